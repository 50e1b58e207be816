"""Clients that leave, a queue that is full, and a server that is told to stop."""

import signal
import socket
import sys
import time

import pytest

from tests.server.process import Server, read

PATH = "/v1/completions"
# Each of these would take minutes, so a test that passes has seen it cancelled.
ENDLESS = {"prompt": "a", "ignore_eos": True}
LONG_PROMPT = {"prompt": [9] * 150_000}
SHORT = {"prompt": "the", "temperature": 0, "max_tokens": 300, "ignore_eos": True}
IDLE = {"requests_processing": 0, "requests_deferred": 0}
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")


@pytest.fixture
def narrow(serve, tiny):
    """Two requests run, and one may wait."""
    server = serve(tiny("llama").folder, "-c", 200_000, "-np", 2, "--max-queue", 1)
    yield server
    server.wait_for(**IDLE)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [ENDLESS, LONG_PROMPT], ids=["mid-answer", "mid-prompt"])
def test_a_client_that_leaves_stops_its_work_and_no_other(narrow, body, stream):
    solo = narrow.post(PATH, SHORT).json["choices"]
    before = narrow.wait_for(**IDLE)
    leaving = narrow.send("POST", PATH, body | {"stream": stream})
    narrow.wait_for(requests_processing=1)
    staying = narrow.send("POST", PATH, SHORT)
    narrow.wait_for(requests_total=before["requests_total"] + 2)
    leaving.close()
    assert read(staying).json["choices"] == solo
    assert narrow.wait_for(**IDLE)["rows_total"] - before["rows_total"] < 50_000


def test_a_full_queue_answers_429_until_a_waiting_client_leaves(narrow):
    running = [narrow.send("POST", PATH, ENDLESS) for _ in range(2)]
    narrow.wait_for(requests_processing=2)
    waiting = narrow.send("POST", PATH, SHORT)
    before = narrow.wait_for(requests_deferred=1)

    refused = narrow.post(PATH, SHORT)
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert (refused.json["error"]["type"], narrow.get("/health").status) == ("rate_limit_error", 200)

    waiting.close()
    after = narrow.wait_for(requests_processing=2, requests_deferred=0)
    assert after["requests_total"] == before["requests_total"]
    following = narrow.send("POST", PATH, SHORT)
    for connection in running:
        connection.close()
    assert read(following).status == 200


def test_a_client_that_leaves_during_its_body_frees_its_place(narrow):
    for _ in range(5):
        narrow.send("POST", PATH, b"{", {"Content-Length": "100"}).close()
        narrow.get("/health")
    assert narrow.post(PATH, SHORT).status == 200
    assert "Error" not in narrow.log


@posix
def test_sigterm_finishes_running_and_waiting_requests(tiny):
    with Server(tiny("llama").folder, "-t", 1, "-np", 1, "-c", 200_000) as server:
        blocker = server.send("POST", PATH, ENDLESS)
        server.wait_for(requests_processing=1)
        whole, streamed = (server.send("POST", PATH, SHORT | {"stream": stream}) for stream in (False, True))
        server.wait_for(requests_deferred=2)
        server.process.terminate()
        wait_until_closed(server)
        blocker.close()
        reply, stream = read(whole).json, read(streamed)
        assert reply["usage"]["completion_tokens"] == 300 and stream.text.endswith("data: [DONE]\n\n")
        assert "".join(event["choices"][0]["text"] for event in stream.events) == reply["choices"][0]["text"]
        assert server.process.wait(60) == 0


@posix
def test_a_second_interrupt_does_not_wait(tiny):
    with Server(tiny("llama").folder, "-t", 1, "-c", 200_000) as server:
        running = server.send("POST", PATH, ENDLESS | {"stream": True})
        server.wait_for(requests_processing=1)
        server.process.send_signal(signal.SIGINT)
        wait_until_closed(server)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
        assert "Traceback" not in server.log
        assert read(running).events[-1]["error"]["message"] == "the server is stopping"


@posix
def test_clients_that_stall_are_dropped_and_do_not_hold_up_sigterm(tiny):
    with Server(tiny("llama").folder, "-t", 1, "-c", 200_000, "--timeout", 1) as server:
        slow = server.send("POST", PATH, b"{", {"Content-Length": "100"})
        # Both responses are more than the system's socket buffers hold; each of the 40 answers repeats the stops.
        stream = server.send("POST", "/completion", ENDLESS | {"stream": True, "n_probs": 100})
        whole = server.send("POST", "/completion", {"prompt": "a", "n_predict": 1, "n": 40, "stop": ["x" * 1024] * 256})
        server.wait_for(requests_total=2)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert read(slow).status == 408
        stream.close()
        whole.close()
        assert "Traceback" not in server.log


def wait_until_closed(server):
    with pytest.raises(ConnectionError):
        for _ in range(6000):
            socket.create_connection(("127.0.0.1", server.port)).close()
            time.sleep(0.01)
