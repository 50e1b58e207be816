"""Past one machine, on Ray: a model cut into stages, or many replicas of the server.

`session.py` sets Ray up before importing it, so import the other modules only inside `connected`.
"""
