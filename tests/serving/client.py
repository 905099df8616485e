"""Each request is sent whole and as a stream. Both must be of the `openai` client's types, and must say the same."""

import copy
import json
from collections import defaultdict
from dataclasses import replace

import requests
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.families import TEMPLATES, their_tokenizer
from tests.support import random_model
from xihe.convert.tokenizer import from_transformers
from xihe.data.tokenizer import Tokenizer
from xihe.store.artifact import Description, RoleFacts
from xihe.store.checkpoint import Checkpoint

HELLO = [{"role": "user", "content": "Say hello."}]


def check_type(kind, value):
    """The client's Completion has no place for two nulls that OpenAI sends: a chunk's finish, an echo's first token."""
    value = copy.deepcopy(value)
    for choice in value["choices"] * (kind is Completion):
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        for values in (choice["logprobs"] or {}).values():
            values[:1] = [first for first in values[:1] if first is not None]
    kind.model_validate(value, strict=True)


def add(total, part):
    for key, value in part.items():
        if isinstance(value, dict):
            total[key] = add(total.get(key) or {}, value)
        elif isinstance(value, str | list) and total.get(key):
            total[key] += value
        elif value is not None or key not in total:
            total[key] = value
    return total


def essence(choice):
    message = choice.get("message") or choice.get("delta") or {"content": choice["text"]}
    calls = [call["function"] for call in message.get("tool_calls", [])]
    logprobs = choice["logprobs"] or {}
    tokens = logprobs.get("tokens") or [entry["token"] for entry in logprobs.get("content", [])]
    texts = message.get("role"), message["content"] or "", message.get("reasoning_content")
    return choice["index"], texts, calls, tokens, logprobs.get("text_offset") or [], choice["finish_reason"]


def post(server, **body):
    is_chat = "messages" in body
    url = f"{server.url}/v1/{'chat/' * is_chat}completions"
    response = requests.post(url, json=body)
    assert response.ok, response.text
    check_type(ChatCompletion if is_chat else Completion, whole := response.json())

    stream = requests.post(url, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    *events, done = [event.removeprefix("data: ") for event in stream.text.strip().split("\n\n")]
    chunks, streamed = list(map(json.loads, events)), defaultdict(dict)
    for chunk in chunks:
        check_type(ChatCompletionChunk if is_chat else Completion, chunk)
        for choice in chunk["choices"]:
            assert not streamed[choice["index"]].get("finish_reason")
            add(streamed[choice["index"]], choice)
    assert [essence(streamed[index]) for index in sorted(streamed)] == list(map(essence, whole["choices"]))
    assert (chunks[-1]["usage"], done) == (whole["usage"], "[DONE]")
    return whole


def message(server, messages=HELLO, **body):
    (choice,) = post(server, messages=messages, **body)["choices"]
    return choice["message"] | {"finish": choice["finish_reason"]}


def save_family(folder, family, template=None, special=()):
    """A random model with a family's tokenizer, which is returned. `template` is a text, or the name of trl's."""
    tokenizer, _ = from_transformers(their_tokenizer(family), None)
    definition, form = json.loads(tokenizer.definition), tokenizer.format
    for token in definition["added_tokens"]:
        token["special"] |= token["content"] in special
    if template:
        source = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
        form = replace(form, template=source)
    tokenizer = Tokenizer(json.dumps(definition), form)
    model = random_model(vocab_size=tokenizer.vocab_size)
    description = Description(model.config, tokenizer, RoleFacts(True, 2048, model.config.rope_theta))
    Checkpoint(folder, "Random", "Instruct").store(model.state_dict(), description)
    return tokenizer
