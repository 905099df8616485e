"""GGUF exports in the real llama.cpp."""

import json
import random

import pytest
import torch

import full_sft
from tests.convert.llama_cpp import default_distribution, export, llama_server, needs_llama_cpp, save_with
from tests.support import CHATS, MOE, chat_rows, random_model, save_model, train, train_adapter, write_rows
from train_tokenizer import train_bpe
from xihe.data.messages import parse_chat
from xihe.data.records import Turn
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding

pytestmark = needs_llama_cpp

DENSE = {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 4}
PLAIN_MOE = MOE | {"norm_topk_prob": False}
IDS = torch.randint(6400, (100,), generator=torch.Generator().manual_seed(0))
PIECES = [
    *["2048", "3.14", "１２", "٣", "It's", "we'LL", "isn't", "’s", "你好", "，", "。", "龘", "羲和", "🙂", "👨‍👩‍👧"],
    *[" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\u3000", "\u00a0", "cafe\u0301", "é", "the", "!?", "<think>"],
]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=12)) for seed in range(150)]

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": '天气 "<&>"', "parameters": PARAMETERS}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}


def difference(folder, model):
    """The largest among all tokens' log-probabilities, at an early, a middle and a late position."""
    ours = model(IDS).logits.log_softmax(-1)
    with llama_server(folder) as server:
        gaps = [server.log_probabilities(IDS[:n].tolist(), 6400) - ours[n - 1] for n in (2, 37, 100)]
    return torch.stack(gaps).abs().max().item()


@pytest.mark.parametrize(
    "shape",
    [
        DENSE,
        {
            "hidden_size": 64,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "rope_theta": 5e4,
            "rms_norm_eps": 0.01,
        },
        PLAIN_MOE | DENSE | {"num_shared_experts": 2},
        MOE | {"num_shared_experts": 0, "num_experts_per_topk": 1},
    ],
    ids=["12/4 heads", "8/2 heads", "top-2 MoE", "top-1 MoE without a shared expert"],
)
def test_float32_gives_our_log_probabilities(tmp_path, shape):
    model = random_model(vocab_size=6400, **shape)
    assert difference(export(save_model(model, tmp_path), tmp_path / "gguf"), model) < 1e-3


def test_it_samples_from_an_export_as_we_do(tmp_path):
    model = random_model(vocab_size=6400)
    wanted, found = default_distribution(model(IDS).logits[-1]), torch.zeros(6400)
    with llama_server(export(save_model(model, tmp_path), tmp_path / "gguf")) as server:
        reply = server.post(
            "/completion", prompt=IDS.tolist(), n_predict=1, n_probs=6400, post_sampling_probs=True, seed=0
        )
    for entry in reply["completion_probabilities"][0]["top_probs"]:
        found[entry["id"]] = entry["prob"]
    assert wanted.count_nonzero() > 40  # its own top_k
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)


def test_a_merged_adapter_gives_the_adapters_log_probabilities(tmp_path, chats):
    base = random_model(vocab_size=6400)
    checkpoint = save_model(base, tmp_path)
    adapted = train_adapter(tmp_path, chats, "lora", max_steps=3, learning_rate=2e-2).load()
    folder = export(checkpoint, tmp_path / "gguf", peft_method="lora")
    assert difference(folder, adapted) < 1e-3
    assert difference(folder, base) > 0.05


@pytest.mark.parametrize("fresh", [False, True], ids=["built in", "freshly trained"])
def test_text_gives_our_token_ids(tmp_path, tokenizer, fresh):
    if fresh:
        tokenizer = train_bpe(TEXTS, 400)
    with llama_server(export(save_with(tokenizer, tmp_path), tmp_path / "gguf")) as server:
        assert [server.tokens(text) for text in TEXTS] == tokenizer.encode_many(TEXTS)


def test_its_jinja_engine_gives_our_prompts(tokenizer, tmp_path):
    ask, system, result = said("user", "冷吗？"), said("system", "Be brief."), said("tool", '{"low": -3}')
    calls = [call(city="北京\n🙂", days=2, scale=1.5, exact=True, at=None, more=[{"a": []}]), call()]
    thinking = said("assistant", "Wait.", reasoning_content=" Ask.\n", tool_calls=calls[:1])
    chats = [
        [ask],
        [said("system", ""), ask],
        [system, said("user", " a\n"), said("assistant", "\nb "), said("user", [{"type": "text", "text": "c"}] * 2)],
        [system, ask, said("assistant", None, tool_calls=calls), result, result],
        [ask, thinking, result, said("assistant", "冷。"), ask],
    ]
    with llama_server(export(save_with(tokenizer, tmp_path), tmp_path / "gguf")) as server:
        for request in [{"messages": chat} | tools for chat in chats for tools in ({}, {"tools": TOOLS * 2})]:
            chat = parse_chat(request)
            assert server.chat_prompt(**request) == tokenizer.chat_prompt(chat.turns, chat.tools), request


@pytest.fixture(scope="module", params=[DENSE | {"hidden_size": 48}, PLAIN_MOE], ids=["12/4 heads", "MoE"])
def by_heart(request, tmp_path_factory, documents):
    """Knows CHATS and one tool call. Each shape has widths that are multiples of 32, and widths that are not."""
    folder = tmp_path_factory.mktemp("by_heart")
    base = train(folder, documents, max_steps=2, **request.param)
    calling = {
        "tools": TOOLS,
        "messages": [said("user", "冷吗？"), said("assistant", "", tool_calls=[call(city="北")])],
    }
    data = [write_rows(folder / "chats.jsonl", [*chat_rows(CHATS), calling])]
    settings = {"max_steps": 110, "batch_size": 9, "learning_rate": 5e-3, "max_seq_len": 256, "device": "cpu"}
    full_sft.main(full_sft.Options(save_dir=folder, data_path=data, **settings))
    return base.as_role("Instruct")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "q8_0"])
def test_a_chat_gets_our_greedy_answer_and_stop(by_heart, tokenizer, tmp_path, dtype):
    prompts = [tokenizer.chat_prompt([Turn("user", question)]) for question, _ in CHATS]
    greedy = Decoding(decode_strategy="greedy", max_new_tokens=30)
    replies = generate(by_heart.load(), prompts, greedy, tokenizer.stop_ids)
    with llama_server(export(by_heart, tmp_path / "gguf", dtype=dtype), flags=[]) as server:
        for (question, answer), ours in zip(CHATS, replies, strict=True):
            theirs = server.post(
                "/v1/chat/completions", messages=[said("user", question)], temperature=0, max_tokens=30
            )
            (choice,), usage = theirs["choices"], theirs["usage"]
            assert tokenizer.decode(ours.tokens) == answer
            assert choice["message"]["content"] == answer.lstrip()  # its parser drops a leading newline
            assert choice["finish_reason"] == ours.finish == "stop"
            assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(ours.prompt), len(ours.tokens))
            raw = server.post("/completion", prompt=ours.prompt, temperature=0, n_predict=30, return_tokens=True)
            assert raw["tokens"] == ours.tokens


def test_a_tool_call_comes_back_parsed(by_heart, tmp_path):
    with llama_server(export(by_heart, tmp_path / "gguf")) as server:
        reply = server.post("/v1/chat/completions", messages=[said("user", "冷吗？")], tools=TOOLS, temperature=0)
    (made,) = reply["choices"][0]["message"]["tool_calls"]
    assert (made["function"]["name"], json.loads(made["function"]["arguments"])) == ("weather", {"city": "北"})


def test_a_base_role_opens_and_ends_a_document_as_in_training(tmp_path, tokenizer):
    data = write_rows(tmp_path / "text.jsonl", [{"text": "河水向东流，月亮绕着地球转。"}] * 2)
    base = train(tmp_path, data, max_steps=60, learning_rate=1e-2)
    with llama_server(export(base, tmp_path / "gguf")) as server:
        assert server.tokens("河水向东流，") == tokenizer.text_prompt("河水向东流，")
        reply = server.post("/completion", prompt="河水向东流，", temperature=0, n_predict=16)
    assert (reply["content"], reply["stop_type"]) == ("月亮绕着地球转。", "eos")
