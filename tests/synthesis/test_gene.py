"""gene.py through the real openai client, against a server on loopback."""

import json
import os
import signal

import pytest

import gene
from xihe.base.errors import UserError
from xihe.base.flags import parse
from xihe.base.interrupts import Interrupted
from xihe.dataset import load_data
from xihe.synthesis.server import exchanges_in


@pytest.fixture
def generate(server, tmp_path):
    def generate(**settings):
        defaults = {
            "base_url": server.url,
            "model": "writer",
            "topics": "茶，rivers",
            "num_samples": 10,
            "concurrency": 1,
        }
        gene.main(gene.Options(output_path=generate.path, **defaults | settings))
        return [json.loads(line) for line in generate.path.read_text(encoding="utf-8").splitlines()]

    generate.path = tmp_path / "chats.jsonl"
    return generate


def test_topics_become_marked_chats_that_train_and_the_key_is_only_sent(server, generate, tmp_path, tokenizer, capsys):
    server.delay = 0.1
    rows = generate(num_samples=20, concurrency=3)
    assert (len(server.seen), server.busiest) == (8, 3)
    assert {(row["generated_by"], row["source"]) for row in rows} == {("writer", "茶"), ("writer", "rivers")}
    assert len(load_data([str(generate.path)], tokenizer, 64, "chat")) == 16
    assert {(body["model"], key) for body, key in server.seen} == {("writer", "Bearer sk-secret")}
    assert "secret" not in str(capsys.readouterr()) + "".join(path.read_text() for path in tmp_path.iterdir())


def test_turns_make_one_chat_a_request(generate):
    assert [len(row["messages"]) for row in generate(turns=2, num_samples=2)] == [4] * 4


def test_rate_limits_server_errors_and_lost_connections_are_retried(server, generate):
    server.script = [{"status": 429}, {"status": 500}, {"missing": 50}]
    assert (len(generate()), len(server.seen)) == (8, 7)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ({"finish": "length"}, "cut off"),
        ({"content": '{"pairs": [{"question": "Q", "ans'}, "not the JSON"),
        ({"content": "I would rather not."}, "not the JSON"),
        ({"content": None}, "not the JSON"),
        ({"content": '{"pairs": [{"question": "Q", "answer": " "}]}'}, "an empty"),
        ({"body": "<html>"}, "not a chat completion"),
        ({"body": '{"choices": []}'}, "not a chat completion"),
        ({"status": 500}, "HTTP 500"),
        ({"status": 400, "body": '{"error": "no such key as sk-secret"}'}, "no such key as [key]"),
    ],
)
def test_a_bad_reply_is_counted_and_a_rerun_sends_only_that_request(server, generate, capsys, step, reason):
    server.script = [{}, step]
    with pytest.raises(UserError, match="some requests failed"):
        generate(max_retries=0)
    assert reason in capsys.readouterr().err
    assert len(generate()) == len(generate()) == 8
    assert [body for body, _ in server.seen[4:]] == [server.seen[1][0]]


def test_duplicates_are_removed_and_their_requests_not_paid_for_again(server, generate, capsys):
    server.script = [
        {"content": json.dumps([{"question": q, "answer": "A"}])} for q in ("Why so?", "why  so？", "1+1", "11")
    ]
    assert len(generate()) == 3 and "1 duplicates" in capsys.readouterr().out
    assert (len(generate()), len(server.seen)) == (3, 4)
    assert (len(generate(num_samples=15)), len(server.seen)) == (7, 6)


def test_rows_that_the_user_removed_stay_removed_until_the_file_is(server, generate):
    generate()
    generate.path.write_bytes(b"".join(generate.path.read_bytes().splitlines(keepends=True)[2:]))
    assert (len(generate()), len(server.seen)) == (6, 4)
    generate.path.unlink()
    assert len(generate()) == 8


def test_ctrl_c_keeps_the_replies_under_way(server, generate):
    server.script = [{}, {"then": lambda: os.kill(os.getpid(), signal.SIGINT)}]
    with pytest.raises(Interrupted, match="same command"):
        generate()
    assert len(generate.path.read_text().splitlines()) == 4
    assert (len(generate()), len(server.seen)) == (8, 4)


@pytest.mark.parametrize(
    ("script", "message", "sent"),
    [
        ([{"status": 401, "body": '"sk-secret is wrong"'}], r"refused the key in \$OPENAI_API_KEY", 1),
        ([{"status": 404}], "no model 'writer'", 1),
        ([{"content": "No."}] * 99, "10 requests in a row", 10),
    ],
)
def test_a_fault_that_would_repeat_stops_the_run(server, generate, script, message, sent):
    server.script = list(script)
    with pytest.raises(UserError, match=message) as error:
        generate(num_samples=100)
    assert len(server.seen) == sent and "secret" not in str(error.value)


def test_there_is_no_default_host(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    for flags in ([], ["--base_url", ""], ["--base_url", "http://user:key@127.0.0.1/v1"]):
        with pytest.raises(UserError, match="--base_url"):
            parse(gene.Options, ["--model", "m", "--topics", "t", *flags])


@pytest.mark.parametrize(
    "form", ["{}", '```json\n{{"Pairs": [{}]}}\n```', "Here [1] you are: [{}] Enjoy!", '<think>{{"a": 1}}</think>[{}]']
)
def test_json_is_found_inside_what_models_put_around_it(form):
    assert exchanges_in(form.format('{"Question": "Price?", "answer": 3.10}')) == [("Price?", "3.10")]
