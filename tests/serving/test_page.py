"""The chat page, in headless Chromium."""

import json
import re
from urllib.parse import urlsplit

import pytest

from tests.serving.conftest import running
from tests.serving.scripted import ScriptedModel, eventually
from tests.support import random_model, save_model
from xihe.serving.options import ServingOptions

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

CHAT = "**/v1/chat/completions"


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        assert not faults


@pytest.fixture
def sent(page):
    """The body of each chat request."""
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    return bodies


def contents(body):
    return [message["content"] for message in body["messages"]]


@pytest.fixture
def restart(start, monkeypatch):
    """Start a server at the address of one that has stopped."""

    def call(stopped, *folder, **settings):
        port = {"port": urlsplit(stopped.url).port}
        monkeypatch.setattr("tests.serving.conftest.ServingOptions", lambda **given: ServingOptions(**given | port))
        start(*folder, **settings)

    return call


def saying(*deltas, ending="[DONE]"):
    """A route's handler that answers in place of the server."""
    events = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), *filter(None, [ending])]
    body = "".join(f"data: {event}\n\n" for event in events)
    return lambda route: route.fulfill(content_type="text/event-stream", body=body)


def refusing(status, code=None):
    error = {"message": "max_tokens: see --max_seq_len and XIHE_API_KEY", "code": code}
    return lambda route: route.fulfill(status=status, json={"error": error})


def say(page, text, wait=True):
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#question", text)
    page.press("#question", "Enter")
    if wait:
        expect(page.locator("#stop")).to_be_hidden()


def test_two_stages_answer_side_by_side_and_nothing_comes_from_elsewhere(page, server, tuned):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    page.check("#compare")
    page.click("#settings summary")
    page.get_by_label("Max tokens").fill("12")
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
    assert "two<|im_end|>\n<|im_start|>assistant\nYes." in scripted.prompts[2]  # the refusal cost no history
    assert "four" in scripted.prompts[-1] and "one" not in scripted.prompts[-1]
    assert "oldest turns forgotten" in page.locator(".note").last.inner_text()
    page.click("#clear")
    expect(page.locator("#question")).to_be_focused()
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


def test_enter_that_ends_a_real_composition_does_not_send(page, server, sent):
    page.goto(server.url)
    expect(page.locator("#send")).to_be_enabled()
    input_method = page.context.new_cdp_session(page)
    input_method.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    input_method.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    input_method.send("Input.insertText", {"text": "你好"})
    assert (page.input_value("#question"), page.locator(".question").count()) == ("你好", 0)
    page.keyboard.press("Enter")
    expect(page.locator(".note")).to_contain_text("token")
    assert list(map(contents, sent)) == [["你好"]]


def test_stop_ends_the_answer_and_the_servers_work_and_the_chat_goes_on(page, start, sent):
    scripted = ScriptedModel()
    server = start(load=scripted.load, max_seq_len=32768, max_new_tokens=30000)
    page.goto(server.url)
    say(page, "go on", wait=False)
    expect(page.locator(".text")).to_contain_text("aaa")
    page.click("#stop")
    expect(page.locator(".note")).to_contain_text("stopped")
    expect(page.locator("#question")).to_be_focused()
    assert eventually(lambda: not server.engine._running)
    say(page, "more", wait=False)
    expect(page.locator(".text").last).to_contain_text("aaa")
    assert contents(sent[1]) == ["go on", page.locator(".text").first.inner_text(), "more"]


def test_an_empty_answer_and_one_stopped_before_its_first_word_stay_in_the_history(page, server, sent):
    page.goto(server.url)
    page.route(CHAT, saying({"content": ""}))
    say(page, "one")
    page.route(CHAT, lambda route: None)  # no response
    with page.expect_request(CHAT):
        say(page, "two", wait=False)
    page.click("#stop")
    page.route(CHAT, saying({"content": "Yes."}))
    say(page, "three")
    notes = page.locator(".note").all_inner_texts()
    assert notes[0].endswith("empty answer") and notes[1].endswith("stopped")
    assert contents(sent[-1]) == ["one", "", "two", "", "three"]


def test_reasoning_is_shown_apart_as_text_and_is_not_sent_back(page, server, sent):
    page.goto(server.url)
    page.route(CHAT, saying({"reasoning_content": "\n<b>Hm"}, {"reasoning_content": "m</b>"}, {"content": "Yes."}))
    for question in ("one", "two"):
        say(page, question)
    assert page.locator(".answer").first.locator(".reasoning, .text").all_inner_texts() == ["<b>Hmm</b>", "Yes."]
    assert sent[1]["messages"][1] == {"role": "assistant", "content": "Yes."}


def test_a_question_that_is_too_long_stays_in_the_box(page, start, tuned):
    page.goto(start(max_seq_len=100).url)
    say(page, "9" * 100)
    expect(page.locator("#message")).to_have_text(
        f"This question is too long for {tuned.label}, which holds 100 tokens. Shorten it."
    )
    assert (page.input_value("#question"), page.locator(".question").count()) == ("9" * 100, 0)
    expect(page.locator("#question")).to_be_focused()
    page.fill("#question", "Say hello.")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".text")).to_have_text("Hello there!")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#question")).to_be_focused()


def test_a_question_outlives_the_server_and_is_sent_when_it_is_back(page, folder, restart, sent):
    with running(folder) as first:
        page.goto(first.url)
        say(page, "Say hello.")
    say(page, "1+1=?")
    expect(page.locator("#message")).to_contain_text("The server cannot be reached. Start it again")
    assert page.input_value("#question") == "1+1=?"
    restart(first)
    expect(page.locator("#message")).to_have_text("The server is back.")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".note").nth(1)).to_contain_text("token")
    assert page.locator(".question").all_inner_texts() == ["Say hello.", "1+1=?"]
    assert contents(sent[-1]) == ["Say hello.", "Hello there!", "1+1=?"]


def test_a_failure_does_not_overwrite_the_next_question(page, server):
    held = []
    page.goto(server.url)
    page.route(CHAT, lambda route: held.append(route))
    say(page, "Say hello.", wait=False)
    page.fill("#question", "the next")
    assert eventually(lambda: page.title() and held)  # Playwright runs handlers only during its own calls
    held[0].abort()
    page.unroute(CHAT)
    page.locator(".answer").get_by_role("button", name="Try again").click()
    expect(page.locator(".text")).to_have_text("Hello there!")
    assert page.input_value("#question") == "the next"


@pytest.mark.parametrize("ending", [None, json.dumps({"error": {"message": "see --device", "code": None}})])
def test_an_answer_that_breaks_off_says_so_and_can_be_asked_for_again(page, server, sent, ending):
    page.goto(server.url)
    page.route(CHAT, saying({"content": "Hel"}, ending=ending), times=1)
    say(page, "Say hello.")
    assert page.locator(".text").inner_text() == "Hel"
    expect(page.locator(".answer .error")).to_contain_text("failed to answer" if ending else "cannot be reached")
    page.locator(".answer").get_by_role("button", name="Try again").click()
    expect(page.locator(".text")).to_have_text("Hello there!")
    assert list(map(contents, sent)) == [["Say hello."]] * 2 and page.locator(".answer .error").count() == 0


def test_when_one_side_fails_it_alone_is_asked_again(page, server, sent, tuned):
    def left_is_busy(route):
        refusing(429, "queue_full")(route) if route.request.post_data_json["model"] == tuned.label else route.fallback()

    page.goto(server.url)
    page.check("#compare")
    page.route(CHAT, left_is_busy)
    say(page, "Say hello.")
    page.unroute(CHAT)
    page.locator(".answer").get_by_role("button", name="Try again").click()
    expect(page.locator(".text").first).to_have_text("Hello there!")
    assert [body["model"] for body in sent] == [tuned.label, f"{tuned.name}-Base", tuned.label]


def test_refusals_are_told_in_plain_words(page, server):
    page.goto(server.url)
    for status, code, words in [
        (400, None, "refused this question"),
        (403, None, "only on its own computer"),
        (404, "model_not_found", "no longer on the server"),
        (413, "request_too_large", "too long"),
        (429, "queue_full", "busy"),
        (500, "model_unusable", "cannot be used"),
        (500, None, "failed to answer"),
        (503, None, "stopping"),
    ]:
        page.route(CHAT, refusing(status, code))
        say(page, "Say hello.")
        expect(page.locator("#message")).to_contain_text(words)
        assert not re.search("--|_|API", page.inner_text("body"))
        assert page.input_value("#question") == "Say hello."


def test_the_key_is_asked_for_plainly_and_only_a_wrong_one_is_called_wrong(page, start):
    page.goto(start(key="sesame").url)
    expect(page.locator("#key-request")).to_have_text("Enter this server's key to chat.")
    assert page.locator(".error:visible").count() == 0
    for key in ("barley", "芝麻开门", "sesame"):
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.insert_text(key)  # over the wrong one, which is selected
        page.keyboard.press("Enter")
        if key != "sesame":
            page.wait_for_function("() => document.getElementById('key').selectionStart === 0")
            assert page.locator(".error:visible").all_inner_texts() == ["That key is wrong. Enter it again."]
    expect(page.locator("#question")).to_be_focused()
    say(page, "Say hello.")
    assert page.locator(".text").inner_text() == "Hello there!"
    assert page.locator("#unlock").is_hidden()


def test_a_key_entered_in_mid_chat_leaves_each_model_its_place_and_history(page, folder, restart, sent, tuned):
    def own_name(route):
        saying({"content": route.request.post_data_json["model"]})(route)

    with running(folder) as first:
        page.goto(first.url)
        page.check("#compare")
        adapter = page.locator("#left option", has_text="Prompt").first.text_content()
        page.select_option("#left", adapter)
        page.select_option("#right", tuned.label)
        page.route(CHAT, own_name, times=2)
        say(page, "one")
    restart(first, key="sesame")
    say(page, "two")
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("sesame\n")
    expect(page.locator("#question")).to_be_focused()
    assert [page.input_value(field) for field in ("#left", "#right", "#question")] == [adapter, tuned.label, "two"]
    page.keyboard.press("Enter")
    expect(page.locator("#stop")).to_be_hidden()
    assert {body["model"]: contents(body) for body in sent[-2:]} == {
        name: ["one", name, "two"] for name in (adapter, tuned.label)
    }
    assert (page.locator(".answer").count(), page.locator(".answer .error").count()) == (4, 0)


def test_the_conversation_survives_side_by_side_and_a_change_of_model(page, server, sent, tuned):
    page.goto(server.url)
    page.route(CHAT, lambda route: saying({"content": route.request.post_data_json["model"]})(route))
    say(page, "one")
    tuned_name, adapter = tuned.label, page.locator("#left option", has_text="Prompt").first.text_content()
    page.check("#compare")
    page.select_option("#right", adapter)
    say(page, "two")
    assert ["another model" in note for note in page.locator(".note").all_inner_texts()] == [False, False, True]
    page.select_option("#left", adapter)  # the two change places
    page.select_option("#right", tuned_name)
    say(page, "three")
    assert {body["model"]: contents(body) for body in sent[-2:]} == {
        name: ["one", tuned_name, "two", name, "three"] for name in (tuned_name, adapter)
    }
    page.uncheck("#compare")
    page.select_option("#left", f"{tuned.name}-Base")
    say(page, "four")
    assert contents(sent[-1]) == ["four"]  # it continues one text
    assert page.locator(".question").all_inner_texts() == ["one", "two", "three", "four"]
    assert page.locator(".answer").count() == 1 + 2 + 2 + 1


def test_a_restart_on_another_folder_brings_its_models_and_settings(page, folder, restart, tmp_path, tuned):
    save_model(random_model(vocab_size=6400), tmp_path)
    with running(folder) as first:
        page.goto(first.url)
        say(page, "Say hello.")
    restart(first, tmp_path, max_new_tokens=1)
    expect(page.locator("#left option")).to_have_text(["Random-Instruct"])
    assert (
        page.inner_text("#message") == f"{tuned.label} is no longer on the server, so Random-Instruct takes its place."
    )
    assert "Max tokens 1 " in page.inner_text("#summary")
    say(page, "1+1=?")
    assert "Random-Instruct · cut at the limit · 1 token ·" in page.locator(".note").last.inner_text()


def test_a_double_click_on_send_asks_once_and_stops_nothing(page, start, sent):
    page.goto(start(load=ScriptedModel().load, max_new_tokens=20).url)
    page.fill("#question", "go on")
    expect(page.locator("#send")).to_be_enabled()
    page.dblclick("#send")
    expect(page.locator(".note")).to_contain_text("cut at the limit · 20 tokens")
    expect(page.locator("#question")).to_be_focused()
    assert list(map(contents, sent)) == [["go on"]]


def test_the_settings_show_the_servers_values_and_only_changes_are_sent(page, start, sent):
    page.goto(start(temperature=0.35, max_new_tokens=7, top_p=0.8, top_k=5, repetition_penalty=1.1).url)
    values = "Temperature 0.35 · Max tokens 7 · Top-p 0.8 · Top-k 5 · Repetition penalty 1.1"
    expect(page.locator("#summary")).to_have_text(values)
    page.click("#settings summary")
    temperature = page.get_by_label("Temperature")
    assert temperature.input_value() == "0.35"
    temperature.fill("3")
    say(page, "one")
    expect(temperature).to_be_focused()  # with the browser's word on the range
    assert (page.input_value("#question"), sent) == ("one", [])
    for value in ("0", ""):
        temperature.fill(value)
        say(page, "one")
    assert temperature.input_value() == "0.35"
    assert [{name: body[name] for name in ("temperature", "max_tokens") if name in body} for body in sent] == [
        {"temperature": 0},
        {},
    ]


def test_a_greedy_server_shows_a_temperature_of_zero(page, start):
    page.goto(start(decode_strategy="greedy", temperature=0.7).url)
    expect(page.locator("#summary")).to_contain_text("Temperature 0 ·")


def test_everything_fits_on_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(server.url)
    page.check("#compare")
    page.click("#settings summary")
    say(page, "Say hello.")
    say(page, "9" * 2000)
    expect(page.locator("#notice")).to_be_visible()
    for part in page.locator("select, input:visible, button:visible, textarea").all():
        expect(part).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [360, 640]
