import json
import math

import pytest
import torch

import eval_model
from tests.support import MOE, chat_rows, random_model, save_model, write_rows

TEXTS = ["好", "A much longer text, 长得多的文字。"]


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("kind", ["text", "chat"])
def test_scores_are_token_weighted_with_answers_only_and_no_balance_loss(tmp_path, tokenizer, capsys, kind, batch_size):
    model = random_model(vocab_size=6400, **MOE)
    save_model(model, tmp_path)
    rows = chat_rows([("Q", text) for text in TEXTS]) if kind == "chat" else [{"text": text} for text in TEXTS]
    path = write_rows(tmp_path / "d.jsonl", rows)
    eval_model.main(eval_model.Options(save_dir=tmp_path, data_path=[path], batch_size=batch_size, json=True))

    start, end = (
        tokenizer.special["<|im_start|>"],
        tokenizer.special["<|im_end|>"] if kind == "chat" else tokenizer.end_of_text,
    )
    prompt = [
        start,
        *tokenizer.encode("user\nQ"),
        end,
        *tokenizer.encode("\n"),
        start,
        *tokenizer.encode("assistant\n"),
    ]
    prompt, nats = prompt if kind == "chat" else [end], []
    for text in TEXTS:
        ids = [*prompt, *tokenizer.encode(text), end]
        scores = model(torch.tensor(ids)).logits.log_softmax(dim=1)
        nats += [-scores[at - 1, ids[at]].item() for at in range(len(prompt), len(ids))]
    loss, size = sum(nats) / len(nats), len("".join(TEXTS).encode())
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": sum(nats) / math.log(2) / size}
    found = json.loads(capsys.readouterr().out)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert found["tokens"] == len(nats)
