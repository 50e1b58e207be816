import base64
import io

import pytest
from PIL import Image

import plait
from tests.deciders import QUESTIONS, STATE

ROUTE = "/v1/systemone"


@pytest.fixture(scope="module")
def d3(serve, decider):
    return serve(decider("d3").folder)


def test_the_route_answers_as_decide_does(d3, decider):
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    one, message = {"angry": QUESTIONS["angry"]}, {"role": "user", "content": []}
    showing = [message | {"content": [{"type": "image_url", "image_url": {"url": url}}]}]
    with plait.load(decider("d3").folder, threads=1, quiet=True) as model:
        usage = {"input_tokens": model.inquiry(STATE, QUESTIONS).tokens, "output_tokens": 0}
        expected = {"model": "mine", "answers": model.decide(STATE, QUESTIONS), "usage": usage}
        assert d3.post(ROUTE, {"model": "mine", "state": STATE, "questions": QUESTIONS}).json == expected
        seen = model.decide([message], one, images=[url])
    for body in ({"state": [message], "images": [url]}, {"state": [message], "files": [url]}, {"state": showing}):
        assert d3.post(ROUTE, body | {"questions": one}).json["answers"] == seen


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"questions": {"q": {"type": "rank"}}}, "question 'q' must be"),
        ({"questions": {}}, "at least one"),
        ({"stream": True}, "stream: this parameter is not supported"),
        ({"images": ["picture.png"]}, "files are never opened"),
        ({"images": ["AAAA"] * 20, "files": ["AAAA"] * 20}, "at most 32 images"),
        ({"state": "x" * 600}, "the limit is 512"),
        ({"state": "x" * 300_000}, "characters"),
    ],
)
def test_a_bad_request_is_a_400(d3, change, message):
    answer = d3.post(ROUTE, {"state": STATE, "questions": QUESTIONS} | change)
    assert answer.status == 400 and message in answer.json["error"]["message"]


def test_another_model_is_a_501(server):
    assert server.post(ROUTE, {"state": STATE, "questions": QUESTIONS}).status == 501
