import random

import pytest

from tests.support import MOE, random_adapter, random_model
from xihe import model as model_file
from xihe.inference.generate import Reply, Row, RunningBatch, generate
from xihe.inference.sampling import Decoding, Sampler


def row(prompt, **settings):
    return Row(Reply(prompt), Sampler(Decoding(**settings)))


@pytest.mark.parametrize("kind", ["dense", "moe", "lora", "prompt", "ptuning", "prefix"])
def test_replies_that_come_and_go_equal_their_solo_replies(kind):
    model = random_model(vocab_size=6400, **MOE if kind == "moe" else {})
    model = model if kind in ("dense", "moe") else random_adapter(model, kind).eval()
    chance, stop_ids = random.Random(0), range(0, 6400, 20)
    rows = [
        row(
            chance.choices(range(6400), k=chance.choice([1, 3, 8, 30])),
            max_new_tokens=chance.choice([1, 4, 9, 20]),
            temperature=chance.choice([0, 0.5]),
            repetition_penalty=chance.choice([1, 1.5]),
            seed=seed,
        )
        for seed in range(16)
    ]
    batch, waiting, abandoned, widest = RunningBatch(model, stop_ids), list(rows), rows[::5], 0
    while waiting or batch.rows:
        if waiting and (not batch.rows or chance.random() < 0.5):
            batch.join(waiting.pop())
        else:
            batch.step()
        widest = max(widest, len(batch.rows))
        for done in [r for r in batch.rows if r.reply.finish or (r in abandoned and len(r.reply.tokens) == 3)]:
            batch.leave(done)

    assert 2 < widest < len(rows)
    for reply, decoding in ((r.reply, r.sampler.decoding) for r in rows):
        (solo,) = generate(model, [reply.prompt], decoding, stop_ids)
        assert reply.tokens == (solo.tokens if reply.finish else solo.tokens[:3])


def test_a_pass_pays_only_for_the_rows_that_take_part(monkeypatch):
    batch, rows = RunningBatch(random_model(), []), [row([1, 2]) for _ in range(8)]
    for each in rows[:7]:
        batch.join(each)
    shapes, attention = [], model_file.F.scaled_dot_product_attention

    def watching(q, k, *rest, **settings):
        shapes.append((len(q), q[0].numel() // batch.model.config.hidden_size, k.size(2)))  # rows, queries, keys
        return attention(q, k, *rest, **settings)

    monkeypatch.setattr(model_file.F, "scaled_dot_product_attention", watching)
    batch.join(row([1] * 40))
    batch.step()
    for each in batch.rows[1:]:
        batch.leave(each)
    batch.step()
    assert shapes[::2] == [(1, 40, 40), (8, 1, 41), (1, 1, 4)]


def test_the_cache_follows_the_real_length_and_not_the_limit(monkeypatch):
    model, sizes = random_model(), []
    new_cache = model.new_cache
    monkeypatch.setattr(model, "new_cache", lambda *size: sizes.append(size) or new_cache(*size))
    batch = RunningBatch(model, [])
    batch.join(row([1, 2, 3], max_new_tokens=30000))
    for _ in range(12):
        batch.step()
    assert sizes == [(1, 6), (1, 14), (1, 30)]
