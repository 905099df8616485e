"""The chat page, in headless Chromium."""

import pytest

from tests.serving.scripted import ScriptedModel, eventually

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        assert not faults


def say(page, text, wait=True):
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#question", text)
    page.press("#question", "Enter")
    if wait:
        expect(page.locator("#send")).to_have_text("Send")


def test_two_stages_answer_side_by_side_and_nothing_comes_from_elsewhere(page, server, tuned):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    page.check("#compare")
    page.fill("#limit", "12")
    for question in ("你是谁？", "1+1=?"):  # Base would refuse a history
        say(page, question)
    left, right = page.locator(".answer").all()[:2]
    assert left.locator(".text").inner_text() == "我是羲和。"
    assert f"{tuned.name}-Base · continues the text · cut at the limit · 12 tokens" in right.inner_text()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert (page.locator(".answer").count(), page.locator(".answer .error").count()) == (4, 0)
    assert fetched and all(url.startswith(f"{server.url}/") for url in fetched)


def test_html_in_a_question_or_an_answer_shows_as_text(page, start):
    html = "<img src=x onerror=\"document.title='ran'\"><b>粗</b>&amp;"
    page.goto(start(load=ScriptedModel(html).load, max_seq_len=256).url)
    say(page, html)
    assert page.locator(".question, .text").all_inner_texts() == [html, html]
    assert (page.locator("#log img, #log b").count(), page.title()) == (0, "Xihe")


def test_history_is_sent_trimmed_to_fit_and_cleared(page, start):
    scripted = ScriptedModel("Yes.")
    page.goto(start(load=scripted.load, max_seq_len=100).url)
    for question in ("one", "two", "9" * 100, "three", "four", "five"):
        say(page, question)
    assert "context holds 100" in page.locator(".answer .error").inner_text()
    assert "two<|im_end|>\n<|im_start|>assistant\nYes." in scripted.prompts[2]  # the refusal cost no history
    assert "four" in scripted.prompts[-1] and "one" not in scripted.prompts[-1]
    page.click("#clear")
    say(page, "six")
    assert scripted.prompts[-1].count("user") == page.locator(".question").count() == 1


def test_enter_does_not_send_while_composing_or_with_shift(page, server):
    page.goto(server.url)
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#question", "ni")
    for event in ({"isComposing": True}, {"keyCode": 229}, {"shiftKey": True}):
        page.dispatch_event("#question", "keydown", {"key": "Enter", **event})
    assert page.input_value("#question") == "ni"
    page.dispatch_event("#question", "keydown", {"key": "Enter"})
    assert page.locator(".question").all_inner_texts() == ["ni"]


def test_stop_ends_the_answer_and_the_servers_work(page, start):
    server = start(load=ScriptedModel().load, max_seq_len=32768, max_new_tokens=30000)
    page.goto(server.url)
    say(page, "go on", wait=False)
    expect(page.locator(".text")).to_contain_text("aaa")
    page.click("#send")
    expect(page.locator(".note")).to_contain_text("stopped")
    assert eventually(lambda: not server.engine._running)


def test_the_key_is_typed_into_the_page(page, start):
    page.goto(start(key="sesame").url)
    expect(page.locator("#problem")).to_contain_text("API key")
    page.fill("#key", "sesame")
    page.press("#key", "Enter")
    say(page, "Say hello.")
    assert page.locator(".text").inner_text() == "Hello there!"
    assert page.locator("#unlock").is_hidden()
