"""The chat page, used in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def configure(page, settings):
    button(page, "Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(str(value))
    button(page, "Done").click()


def type_and_send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    """Returns the request's body and the finished answer."""
    with page.expect_request(CHAT) as sent:
        type_and_send(page, text)
    return sent.value.post_data_json, finished(page)


def finished(page):
    answer = page.get_by_label("Assistant").last
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def script(page, *deltas, ending="data: [DONE]\n\n"):
    """Answers in the model's place, with what no small model would say on demand."""
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": "stop"}] * ("DONE" in ending)
    body = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices) + ending
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def test_a_conversation_with_settings(visit, smol):
    page = visit(smol)
    expect(page.locator("#model")).to_have_text(smol.get("/v1/models").json["data"][0]["id"])
    expect(page.get_by_label("Top k")).to_have_attribute("placeholder", "40")
    configure(page, {"System prompt": "Be brief.", "Temperature": 0, "Max tokens": 7})
    sent, answer = ask(page, "What is the capital of France?")
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    assert sent == {"messages": messages, "temperature": 0, "max_tokens": 7, "stream": True}
    expect(answer).to_contain_text("Paris")
    expect(answer.locator(".speed")).to_have_text(re.compile(r"7 tokens · \d+\.\d tokens/s · reached the token limit"))

    said = {"role": "assistant", "content": answer.locator("> .markdown").inner_text()}
    page.reload()
    sent, _ = ask(page, "And Italy?")
    assert sent["messages"] == [*messages, said, {"role": "user", "content": "And Italy?"}]

    with page.expect_request(CHAT) as again:
        button(page, "Regenerate").click()
    assert again.value.post_data_json == sent
    finished(page)
    expect(page.locator("article")).to_have_count(4)

    button(page, "New chat").click()
    expect(page.get_by_text("Start a conversation")).to_be_visible()
    assert ask(page, "Hi")[0]["messages"] == [messages[0], {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("how", ["Stop", "Escape", "New chat"])
def test_stopping_ends_the_work_on_the_server(visit, smol, how):
    page = visit(smol)
    endless = {"ignore_eos": True, "max_tokens": 1500, "temperature": 0}
    page.route(CHAT, lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | endless)))
    before = smol.metrics()["tokens_predicted_total"]
    type_and_send(page, "Tell a story.")
    expect(page.locator("[aria-busy=true] > .markdown")).to_contain_text(re.compile(r"\w+ \w+"))
    page.keyboard.press(how) if how == "Escape" else button(page, how).click()
    expect(button(page, "Send")).to_be_visible()
    assert smol.wait_for(requests_processing=0)["tokens_predicted_total"] - before < 1500
    if how == "New chat":
        expect(page.locator("article")).to_have_count(0)
    else:
        expect(finished(page)).to_contain_text(re.compile(r"\w+ \w+.*stopped", re.DOTALL))


def test_text_stays_text_and_reasoning_stays_apart(visit, server):
    page = visit(server, permissions=["clipboard-read", "clipboard-write"])
    markup = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
    script(page, {"reasoning_content": "Hmm " + markup}, {"content": markup}, {"content": "\n```sh\nls  -l\n```"})
    _, answer = ask(page, markup)
    expect(page.get_by_label("You")).to_have_text(markup)
    expect(answer.locator("> .markdown > p")).to_have_text(markup)
    assert page.locator("#transcript :is(img, script)").count() == 0

    expect(answer.get_by_text("Hmm")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("Hmm")).to_be_visible()

    button(answer.locator("figure"), "Copy").click()
    expect(button(answer, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "ls  -l"


def test_the_browser_refuses_to_parse_strings_as_html(browser, server):
    with browser.new_page() as page:
        page.goto(server.url)
        attempt = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.message } }"
        assert "TrustedHTML" in page.evaluate(attempt)


def test_errors_are_shown_and_the_chat_goes_on(visit, server):
    page = visit(server)
    configure(page, {"Max tokens": 2})
    _, answer = ask(page, "far too long " * 500)
    expect(answer.get_by_role("alert")).to_contain_text(re.compile("context.*Start a new chat"))
    sent, answer = ask(page, "Hi")
    assert sent["messages"] == [{"role": "user", "content": "Hi"}]
    expect(answer.get_by_role("alert")).to_be_hidden()

    for ending, message in (("", "connection was lost"), ('data: {"error": {"message": "no room"}}\n\n', "no room")):
        script(page, {"content": "Half"}, ending=ending)
        expect(ask(page, "Hi")[1]).to_contain_text(re.compile(f"Half.*{message}"))

    page.route(CHAT, lambda route: route.abort())
    expect(ask(page, "Hi")[1]).to_contain_text("cannot be reached")
    page.unroute(CHAT)
    button(page, "Try again").click()
    expect(finished(page).get_by_role("alert")).to_be_hidden()


def test_the_page_asks_for_the_key(visit, serve, tiny):
    server = serve(tiny("llama").folder, "--api-key", "right", "--alias", "guarded")
    page = visit(server)
    key = page.get_by_role("dialog").get_by_label("API key")
    key.fill("wrong")
    key.press("Enter")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()
    key.fill("right")
    key.press("Enter")
    expect(page.locator("#model")).to_have_text("guarded")
    page.reload()
    configure(page, {"Max tokens": 2})
    expect(ask(page, "Hi")[1].locator(".speed")).to_contain_text("token")


def test_keys(visit, server):
    page = visit(server)
    script(page, {"content": "Yes"})
    expect(page.get_by_label("Message")).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    finished(page)
    assert page.get_by_label("You").all_inner_texts() == ["a\nb"]
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_phone_in_the_dark(visit, server):
    page = visit(server, viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True, color_scheme="dark")
    wide = "w" * 200
    script(page, {"content": f"{wide}\n\n```\n{wide}\n```\n|{wide}|\n|-|\n" + "\nline\n" * 40 + "\nthe end"})
    type_and_send(page, wide)
    expect(page.get_by_label("Message")).to_have_value(wide + "\n")
    button(page, "Send").tap()
    expect(finished(page).get_by_text("the end")).to_be_in_viewport()
    for name in ("Send", "Settings", "Regenerate"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.body.scrollWidth, document.querySelector('main').scrollWidth]") == [320, 320]
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 64


@pytest.mark.parametrize("name", ["missing.js", "..%2F__init__.py", "..%5C__init__.py", "%00"])
def test_only_the_pages_own_files_are_served(server, name):
    assert server.get(f"/page/{name}").status == 404
