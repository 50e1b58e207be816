def test_timings_and_metrics_count_guesses(serve, tiny):
    server = serve(tiny("llama").folder, "-md", tiny("llama").folder, "--draft-min", 3)
    body = {"prompt": ["the thin", "a"], "max_tokens": 20, "ignore_eos": True, "temperature": 0}
    timings, metrics = server.post("/v1/completions", body).json["timings"], server.metrics()
    assert timings["draft_n"] == metrics["spec_decode_num_draft_tokens_total"]
    assert timings["draft_n_accepted"] == metrics["spec_decode_num_accepted_tokens_total"] > 0
    assert 0 < metrics["spec_decode_num_drafts_total"] < timings["draft_n"]
