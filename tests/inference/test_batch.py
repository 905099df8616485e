import random
from pathlib import Path

import pytest
import torch

from tests.support import MOE, random_adapter, random_model
from xihe import model as model_file
from xihe.inference import prefixes
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding
from xihe.inference.generate import as_they_finish, generate, stream_tokens
from xihe.inference.sampling import Decoding, Sampler

CPU = torch.device("cpu")


def row(prompt, index=0, **settings):
    return Row(Reply(list(prompt)), Sampler(Decoding(**settings), index))


def finish(batch, *rows, batch_size=32):
    return list(as_they_finish(batch, rows, batch_size))


def watched(model):
    """The list that gets the lengths of each pass."""
    passes = []
    model.register_forward_pre_hook(lambda _, inputs: passes.append([length for length in inputs[1] if length]))
    return passes


def model_of(kind):
    model = random_model(vocab_size=6400, **MOE if kind == "moe" else {})
    return model if kind in ("dense", "moe") else random_adapter(model, kind).eval()


@pytest.mark.parametrize("kind", ["dense", "moe", "lora", "prompt", "ptuning", "prefix"])
def test_replies_that_come_and_go_and_share_prefixes_equal_their_solo_replies(kind):
    model, chance, stop_ids = model_of(kind), random.Random(0), range(0, 6400, 20)
    system = chance.choices(range(6400), k=100)
    rows = [
        row(
            system[: chance.choice([0, 2, 12, 100])] + chance.choices(range(6400), k=chance.choice([1, 3, 8, 70])),
            max_new_tokens=chance.choice([1, 4, 9, 20]),
            temperature=chance.choice([0, 0.5]),
            repetition_penalty=chance.choice([1, 1.5]),
            seed=seed,
        )
        for seed in range(24)
    ]
    batch, waiting, abandoned, widest = RunningBatch(for_decoding(model, CPU), stop_ids), list(rows), rows[::5], 0
    batch._prompt_budget = 90
    while waiting or batch.rows:
        if waiting and (not batch.rows or chance.random() < 0.5):
            batch.join(waiting.pop())
        else:
            batch.step()
        widest = max(widest, len(batch.rows))
        for done in [r for r in batch.rows if r.reply.finish or (r in abandoned and chance.random() < 0.2)]:
            batch.leave(done)

    assert 2 < widest < len(rows)
    for reply, decoding in ((r.reply, r.sampler.decoding) for r in rows):
        (solo,) = generate(model, [reply.prompt], decoding, stop_ids)
        assert reply.tokens == (solo.tokens if reply.finish else solo.tokens[: len(reply.tokens)])


@pytest.mark.parametrize("kind", ["dense", "prompt"])
def test_log_probabilities_are_those_of_a_plain_pass(kind):
    model, prompt = model_of(kind), list(range(40, 70))
    batch = RunningBatch(model, [])
    batch._prompt_budget = 11
    finish(batch, row(prompt, max_new_tokens=1))  # a prompt that is scored must not be copied
    rows = [row(prompt[:length], max_new_tokens=4, presence_penalty=2, seed=1) for length in (30, 1, 20, 9)]
    for each, top in zip(rows, (3, 0, 1, None), strict=True):
        each.top_logprobs, each.scores_prompt = top, top is not None
    finish(batch, *rows)

    assert rows[3].reply.logprobs == rows[3].reply.prompt_logprobs == []
    for each in rows[:3]:
        log_probs = model(torch.tensor(each.sequence[:-1])).logits.detach().log_softmax(dim=1)
        found = each.reply.prompt_logprobs + each.reply.logprobs
        for (value, top), token, expected in zip(found, each.sequence[1:], log_probs, strict=True):
            best, ids = expected.topk(each.top_logprobs)
            assert value == pytest.approx(float(expected[token]), abs=1e-4)
            assert [one for one, _ in top] == ids.tolist()
            assert [one for _, one in top] == pytest.approx(best.tolist(), abs=1e-4)


def test_the_prompt_of_several_answers_is_read_once():
    passes = watched(model := random_model())
    rows = finish(RunningBatch(model, []), *(row(range(40), index, seed=0, max_new_tokens=2) for index in range(4)))
    assert passes == [[39], [1] * 4, [1] * 4]
    assert len({tuple(each.reply.tokens) for each in rows}) > 1


def test_a_system_turn_is_read_once_and_rows_that_finish_make_room():
    passes = watched(model := random_model())
    rows = [row([*range(30), 40 + at, 7, 7], max_new_tokens=20 if at == 0 else 2) for at in range(6)]
    assert finish(RunningBatch(model, []), *rows, batch_size=2) == [*rows[1:], rows[0]]
    assert len(passes) == 21 and max(map(len, passes)) == 2
    assert sum(map(sum, passes)) == 30 + 6 * 2 + 20 + 5 * 2


def test_a_chats_history_is_not_read_again_by_the_next_batch():
    passes, first = watched(model := random_model()), row(range(20), max_new_tokens=5)
    finish(batch := RunningBatch(model, []), first)
    second = row([*first.sequence, 3, 4, 5], temperature=0, max_new_tokens=3)
    passes.clear()
    tokens = list(stream_tokens(RunningBatch(model, [], batch.recent), second))
    assert passes == [[3], [1], [1], [1]]
    assert tokens == generate(model, [second.reply.prompt], second.sampler.decoding, [])[0].tokens
    assert len(batch.recent.sequences) == 1  # the longer one stands for both


def test_recent_sequences_are_bounded(monkeypatch):
    model = random_model()
    monkeypatch.setattr(prefixes, "MAX_BYTES", model.new_cache(1, 35).both.nbytes)
    finish(batch := RunningBatch(model, []), *(row([at] * 10, max_new_tokens=1) for at in range(9)), batch_size=1)
    assert [one.tokens[0] for one in batch.recent.sequences] == [6, 7, 8]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_prompt_that_comes_again_gets_the_same_bits(dtype):
    batch = RunningBatch(for_decoding(random_model(), CPU, dtype), [])
    first, again = (row(range(30), seed=1, max_new_tokens=20) for _ in range(2))
    first.top_logprobs = again.top_logprobs = 0
    finish(batch, first, again, batch_size=1)
    assert first.reply == again.reply


def test_answers_go_on_while_a_long_prompt_is_read():
    passes = watched(model := random_model())
    finish(RunningBatch(model, []), row([1], max_new_tokens=5), row([2] * 1101, max_new_tokens=1))
    assert passes == [[1, 512], [1, 512], [1, 76], [1, 1], [1]]


def test_a_pass_pays_only_for_the_rows_that_take_part(monkeypatch):
    batch = RunningBatch(random_model(), [])
    batch.join(*(row([at]) for at in range(7)))
    batch.step()
    shapes, mask_after = [], model_file.mask_after

    def watching(*arguments):
        shapes.append((mask := mask_after(*arguments)).shape)
        return mask

    monkeypatch.setattr(model_file, "mask_after", watching)
    batch.join(row([9] * 41))
    batch.step()
    for each in batch.rows[1:]:
        batch.leave(each)
    batch.step()
    assert shapes == [(7 * 2, 2), (1, 40, 40), (1 * 2, 3)]  # a step has a mask for each row and head of keys


def test_the_cache_follows_the_real_length_and_not_the_limit(monkeypatch):
    model, sizes = random_model(), []
    new_cache = model.new_cache
    monkeypatch.setattr(model, "new_cache", lambda *size: sizes.append(size) or new_cache(*size))
    batch = RunningBatch(model, [])
    batch.join(row([1, 2, 3], max_new_tokens=30000))
    for _ in range(140):
        batch.step()
    assert sizes == [(1, 64), (1, 130), (1, 262)]


def test_nothing_of_an_interrupted_pass_is_used_again():
    model, prompt, greedy = random_model(), list(range(20)), Decoding(temperature=0, max_new_tokens=5)
    batch, (expected,) = RunningBatch(model, []), generate(model, [prompt], greedy, [])

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        next(stream_tokens(batch, Row(Reply(prompt), Sampler(greedy))))
    assert list(stream_tokens(batch, Row(Reply(prompt), Sampler(greedy)))) == expected.tokens


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="only Linux tells")
def test_the_unused_part_of_a_cache_takes_no_memory():
    def resident():
        return 4096 * int(Path("/proc/self/statm").read_text().split()[1])

    model, before = random_model(), resident()
    cache = model.new_cache(32, 2**18)
    with torch.no_grad():
        model(torch.arange(40), [40] + [0] * 31, cache=cache)
    assert resident() - before < cache.both.nbytes / 10


def test_short_rows_do_not_attend_as_far_as_a_long_neighbour():
    cache = random_model().new_cache(3, 3000)
    cache.filled = [2200, 5, 9]
    assert [group.mask.size(-1) for group in cache.extend([1, 1, 1]).groups] == [2201, 10]
