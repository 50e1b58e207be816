from hypothesis import HealthCheck, settings

fuzzed = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
