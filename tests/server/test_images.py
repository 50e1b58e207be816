import socket
from base64 import b64encode

import numpy as np
import pytest
from PIL import Image

from tests.media.files import data_url, png_header, saved
from tests.models.vision.seeing import picture

URL = data_url(picture(90, 60))
GREEDY = {"max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def seer(serve, tiny):
    return serve(tiny("idefics3").folder)


def bodies(*urls):
    """The same question in each dialect, by path."""

    def source(url):
        inline = url.startswith("data:")
        return {"type": "base64", "data": url.partition(",")[2]} if inline else {"type": "url", "url": url}

    def said(parts, text="text"):
        return [{"role": "user", "content": [*parts, {"type": text, "text": "What is it?"}]}]

    responses = said(({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls), "input_text")
    return {
        "/v1/chat/completions": {"messages": said({"type": "image_url", "image_url": {"url": url}} for url in urls)},
        "/v1/messages": {"messages": said({"type": "image", "source": source(url)} for url in urls)},
        "/v1/responses": {"input": responses},
    }


def test_the_dialects_agree_and_encode_once(seer):
    urls, before = (data_url(picture(90, 60, 5)), data_url(picture(30, 60, 6))), seer.metrics()["images_total"]
    chat, messages, responses = (seer.post(path, body | GREEDY).json for path, body in bodies(*urls).items())
    assert seer.metrics()["images_total"] == before + 2
    text, usage = chat["choices"][0]["message"]["content"], chat["usage"]
    assert text == messages["content"][0]["text"] == responses["output"][0]["content"][0]["text"]
    assert usage["prompt_tokens_details"]["image_tokens"] == 2 * 7 * 16
    counted = seer.post("/v1/messages/count_tokens", bodies(*urls)["/v1/messages"]).json["input_tokens"]
    assert counted == usage["prompt_tokens"] == responses["usage"]["input_tokens"]


def test_a_tools_result_may_be_a_picture(seer):
    image = bodies(URL)["/v1/messages"]["messages"][0]["content"][0]

    def count(content):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        turns = zip(("user", "assistant", "user"), ("Look", [call], [result]), strict=True)
        body = {"messages": [{"role": role, "content": said} for role, said in turns]}
        return seer.post("/v1/messages/count_tokens", body).json["input_tokens"]

    assert count([image]) > count([]) + 7 * 16


def test_llama_servers_multimodal_prompt(seer):
    props = seer.get("/props").json
    prompt = {"prompt_string": f"a{props['media_marker']}b", "multimodal_data": [URL.partition(",")[2]]}
    assert seer.post("/completion", {"prompt": prompt, "n_predict": 1}).json["tokens_evaluated"] > 7 * 16
    assert props["modalities"]["vision"] and props["max_images"] == 32


def test_a_photograph_is_not_counted_as_text(seer):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8))
    assert len(url := data_url(noise)) > 8 << 20
    assert seer.post("/v1/chat/completions", bodies(url)["/v1/chat/completions"] | GREEDY).status == 200


def test_no_file_or_url_is_opened(seer, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(picture(9, 9)))
    with socket.create_server(("127.0.0.1", 0)) as own:
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{own.getsockname()[1]}/a.png"):
            tries = list(bodies(url).items())
            tries += ("/v1/messages/count_tokens", tries[1][1]), ("/apply-template", tries[0][1])
            for message in ({"content": [{"type": "image", "path": url}]}, {"content": "?", "images": [url]}):
                tries.append(("/v1/chat/completions", {"messages": [{"role": "user", **message}]}))
            tries.append(("/completion", {"prompt": {"prompt_string": "<__media__>", "multimodal_data": [url]}}))
            for route, body in tries:
                answer = seer.post(route, body)
                assert answer.status == 400 and "never opened" in answer.text, route
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


def test_bad_pictures_are_named(seer, server):
    for target, urls, cause in [
        (server, [URL], "reads no images"),
        (seer, [URL, URL[:300]], "image 2 is damaged"),
        (seer, ["data:image/png;base64,!"], "base64 is damaged"),
        (seer, [f"data:;base64,{b64encode(png_header(20_000, 20_000)).decode()}"], "20000 by 20000"),
        # These have no pixels, so decoding one would be another error.
        (seer, [f"data:;base64,{b64encode(png_header(8000, 8000)).decode()}"] * 32, "the prompt's images take"),
        (seer, [URL] * 33, "at most 32 images"),
    ]:
        for path, body in bodies(*urls).items():
            answer = target.post(path, body)
            assert answer.status == 400 and cause in answer.text, (path, answer.text)
    assert not server.get("/props").json["modalities"]["vision"]
