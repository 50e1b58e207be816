import re

from tests.server.process import Server


def test_metrics_count_hits_and_misses(tiny):
    with Server(tiny("granitemoe").folder, "-t", 1, "--expert-cache", "1G") as server:
        server.post("/v1/completions", {"prompt": "the thin", "max_tokens": 8, "ignore_eos": True})
        found = re.findall(r'^plait:expert_cache_(\w+)\{device="cpu"\} (\S+)$', server.get("/metrics").text, re.M)
    assert [name for name, value in found if float(value) > 0] == ["hits_total", "misses_total", "bytes"]
