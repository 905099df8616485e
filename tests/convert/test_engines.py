"""Each family's GGUF export in the real llama.cpp and the real Ollama."""

import pytest
import torch

import xihe
from tests.convert.llama_cpp import export, llama_server, needs_llama_cpp
from tests.convert.ollama import needs_ollama, ollama_server
from tests.convert.test_llama_cpp import TEXTS
from tests.families import FAMILIES, import_family, their_tokenizer
from tests.support import CHATS, chat_rows, write_rows
from xihe.data.records import Turn
from xihe.store.find import find_role

IDS = torch.randint(3, 256, (150,), generator=torch.Generator().manual_seed(0))
LONG = (Turn("system", "Be brief."), Turn("user", "Hi 12"), Turn("assistant", "你好"), Turn("user", "1+1=?"))


@needs_llama_cpp
@pytest.mark.parametrize("family", [*FAMILIES, "tinyllama with one space"])
def test_llama_cpp_gives_our_tokens_prompts_and_log_probabilities(tmp_path, family):
    family, _, variant = family.partition(" ")
    role = import_family(family, tmp_path, tokenizer=their_tokenizer(family, space_first_only=bool(variant)))
    model, tokenizer = role.load(), role.tokenizer()
    ours = model(IDS).logits.log_softmax(-1)
    texts = [text.replace("e\u0301", "é") for text in TEXTS]  # llama.cpp applies no NFC
    with llama_server(export(role, tmp_path / "gguf")) as server:
        for n in (2, 150):
            assert (server.log_probabilities(IDS[:n].tolist(), ours.size(1)) - ours[n - 1]).abs().max() < 1e-3
        assert [server.tokens(" " * bool(variant) + text) for text in texts if text[0] != " "] == [
            tokenizer.encode(text) for text in texts if text[0] != " "
        ]
        for turns in (LONG, LONG[-1:]):
            assert server.chat_prompt(messages=[turn.as_message() for turn in turns]) == tokenizer.chat_prompt(turns)


@needs_ollama
@pytest.mark.parametrize("family", ["xihe", *FAMILIES])
def test_ollama_gives_our_greedy_answers_from_prompts_of_our_length(tmp_path, tuned, family):
    role = tuned
    if family != "xihe":
        folder, data = import_family(family, tmp_path).save_dir, write_rows(tmp_path / "a.jsonl", chat_rows(CHATS[:6]))
        xihe.full_sft(data, save_dir=folder, max_steps=60, learning_rate=1e-2, device="cpu")
        role = find_role(folder, None, None)
    tokenizer = role.tokenizer()
    with ollama_server(export(role, tmp_path / "gguf")) as server:
        for question, answer in CHATS[:6]:
            reply = server.chat([{"role": "user", "content": question}])
            said = reply["message"]["content"].rpartition("</think>")[2].strip()
            assert (said, reply["done_reason"]) == (answer, "stop")
            assert reply["prompt_eval_count"] == len(tokenizer.chat_prompt([Turn("user", question)]))
        for turns in (LONG, (*LONG[:3], Turn("system", "Now in French."), LONG[3]), (LONG[0], *LONG[2:])):
            reply = server.chat([turn.as_message() for turn in turns], num_predict=1)
            assert reply["prompt_eval_count"] == len(tokenizer.chat_prompt(turns))
