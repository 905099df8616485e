"""Sampling parameters, batches and log-probabilities, against the plain forward pass of transformers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import requests
import torch

from tests.families import load_theirs
from tests.serving.client import HELLO, message, post, save_family
from tests.serving.conftest import running
from tests.serving.scripted import ScriptedModel, eventually
from tests.support import random_model, save_model
from xihe.data.records import Turn


@pytest.fixture(scope="module")
def exact(folder):
    with running(folder, load=lambda served: served.load(torch.device("cpu"), "float32"), max_new_tokens=12) as server:
        yield server


@pytest.fixture(scope="module")
def log_probs(exported):
    model = load_theirs(exported).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(dim=1)


def texts(completion):
    return [choice["text"] for choice in completion["choices"]]


@pytest.mark.parametrize("stop", ["", [""], [], ["", "zzz"]])
def test_an_empty_stop_stops_nothing(exact, stop):
    assert message(exact, stop=stop)["content"] == "Hello there!"


def test_a_stop_string_may_name_a_control_token(exact, tokenizer):
    reply = post(exact, prompt="Hi", stop="<|im_start|>", logit_bias={tokenizer.special["<|im_start|>"]: 100})
    assert (texts(reply), reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        [""],
        "stop",
        1,
    )


@pytest.mark.parametrize(("frequency", "presence"), [(-2, 0), (0, -2), (2, 1)])
def test_penalties_and_biases_follow_openais_formula(exact, log_probs, tokenizer, frequency, presence):
    prompts = ["Count", "One", "Say", "天空", "Hello", "1+"]  # several, since a penalty need not change each answer
    bias = dict.fromkeys(tokenizer.stop_ids, -100) | {700: 6.5}

    def by_the_formula(prompt):
        answer = []
        for _ in range(12):
            scores = log_probs(tokenizer.text_prompt(prompt) + answer)[-1]
            for token, amount in [*bias.items(), *((t, -n * frequency - presence) for t, n in Counter(answer).items())]:
                scores[token] += amount
            answer.append(int(scores.argmax()))
        return tokenizer.decode(answer)

    body = {"prompt": prompts, "logit_bias": bias}
    reply = post(exact, frequency_penalty=frequency, presence_penalty=presence, **body)
    assert texts(reply) == list(map(by_the_formula, prompts)) != texts(post(exact, **body))


def test_each_prompt_of_a_batch_gets_the_n_answers_that_it_gets_alone(exact, tokenizer):
    prompts, settings = ["从前", "Once"], {"temperature": 2, "seed": 3, "n": 3}
    alone = [post(exact, prompt=prompt, **settings) for prompt in prompts]
    ids = [tokenizer.text_prompt(prompt) for prompt in prompts]
    for batch in (post(exact, prompt=prompts, **settings), post(exact, prompt=ids, **settings)):
        assert texts(batch) == texts(alone[0]) + texts(alone[1])
        assert len(set(texts(batch))) == 6
        assert batch["usage"]["prompt_tokens"] == sum(map(len, ids))
        assert batch["usage"]["completion_tokens"] == sum(one["usage"]["completion_tokens"] for one in alone)
    assert texts(post(exact, prompt=ids[0], **settings | {"n": 1})) == texts(alone[0])[:1]


def test_a_chats_logprobs_are_the_models_and_their_bytes_spell_the_content(exact, log_probs, tokenizer):
    messages, answer = [{"role": "user", "content": "写一个难字"}], tokenizer.encode("龘🙂好")
    expected = log_probs(tokenizer.chat_prompt([Turn("user", "写一个难字")]) + answer)[-len(answer) - 1 : -1]
    for choice in post(exact, messages=messages, logprobs=True, top_logprobs=3, n=2)["choices"]:
        entries = choice["logprobs"]["content"]
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == choice["message"]["content"]
        for entry, token, row in zip(entries, answer, expected, strict=True):
            found = [entry["logprob"], *(top["logprob"] for top in entry["top_logprobs"])]
            assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)
    assert entries[0]["token"].startswith("bytes:\\xe9")


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_scores_the_prompt(exact, log_probs, tokenizer, as_ids, max_tokens):
    text = "天空 is the cat"
    ids = tokenizer.encode(text) if as_ids else tokenizer.text_prompt(text)
    reply = post(
        exact, prompt=ids if as_ids else text, echo=True, logprobs=2, max_tokens=max_tokens, logit_bias={700: 99}
    )
    (choice,), sequence = reply["choices"], ids + [700] * max_tokens
    assert (choice["text"], choice["finish_reason"]) == (text + tokenizer.decode([700]) * max_tokens, "length")
    assert reply["usage"]["completion_tokens"] == max_tokens

    found, expected = choice["logprobs"], log_probs(sequence)[:-1]
    assert "".join(found["tokens"]) == choice["text"]
    assert found["text_offset"] == [len("".join(found["tokens"][:at])) for at in range(len(found["tokens"]))]
    assert (found["token_logprobs"][0] is None) == as_ids  # a text comes after the token that opens a document
    scored = zip(*(found[key][as_ids:] for key in ("tokens", "token_logprobs", "top_logprobs")), strict=True)
    for (spelled, value, top), token, row in zip(scored, sequence[1:], expected, strict=True):
        assert top[spelled] == value == pytest.approx(row[token].item(), abs=1e-4)
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)


def test_a_completion_lists_its_end_token_and_counts_offsets_from_the_prompt(exact, tokenizer):
    (choice,) = post(exact, prompt="Hi", logprobs=0, logit_bias={tokenizer.end_of_text: 100})["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (
        "",
        ["<|endoftext|>"],
        [2],
    )


def test_a_prompt_that_fills_the_context_can_still_be_scored(exact):
    body = {"prompt": [5] * exact.default.context, "echo": True, "logprobs": 0, "max_tokens": 0}
    assert len(post(exact, **body)["choices"][0]["logprobs"]["tokens"]) == exact.default.context
    assert requests.post(f"{exact.url}/v1/completions", json=body | {"max_tokens": 1}).status_code == 400


def test_offsets_skip_the_space_that_sentencepiece_adds(start, tmp_path):
    save_family(tmp_path, "tinyllama")
    found = post(start(tmp_path), prompt="the cat runs", echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    assert (found["tokens"], found["text_offset"]) == ([" the", " cat", " runs"], [0, 3, 7])


@pytest.mark.parametrize("stop", [[], ["!"]])
def test_more_answers_than_the_queue_holds_are_served(start, stop):
    choices = post(start(max_batch=2, max_queue=0), messages=HELLO, n=7, stop=stop)["choices"]
    assert [choice["message"]["content"] for choice in choices] == ["Hello there" + "!" * (not stop)] * 7


def test_a_later_request_does_not_wait_for_the_whole_of_a_batch(start):
    scripted = ScriptedModel()
    server = start(load=scripted.load, max_batch=1, max_queue=1)
    with ThreadPoolExecutor() as pool:
        pool.submit(requests.post, f"{server.url}/v1/completions", json={"prompt": "go on", "n": 128, "max_tokens": 50})
        assert eventually(lambda: scripted.passes)
        assert requests.post(f"{server.url}/v1/completions", json={"prompt": "me too", "max_tokens": 1}).ok
        assert sum("go on" in prompt for prompt in scripted.prompts) < 128
        server.should_exit = True


def test_an_answer_that_is_not_streamed_wakes_the_event_loop_once(start):
    server = start()
    server.client.models.list()  # by now it has an event loop
    server.engine.call_soon = wake = Mock(wraps=server.engine.call_soon)
    reply = server.client.chat.completions.create(model="xihe", messages=HELLO)
    assert reply.usage.completion_tokens > wake.call_count == 1


def test_a_prompt_is_scored_in_fp32_where_answers_are_in_half_precision(start, tmp_path):
    save_model(model := random_model(vocab_size=6400, hidden_size=256), tmp_path)  # wide enough for bf16
    ids = list(range(50, 70))
    reply = start(tmp_path).client.completions.create(model="xihe", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    expected = model(torch.tensor(ids[:-1])).logits.log_softmax(dim=1)[range(19), ids[1:]]
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
