import random
from collections import Counter
from itertools import pairwise

import pytest

from tests.support import TINY, as_flags, assert_same_weights, interrupted, run, script, train, write_rows
from xihe.dataset import load_data
from xihe.store.checkpoint import Checkpoint
from xihe.training import ramp
from xihe.training.options import TrainOptions
from xihe.training.ramp import RampUpdates

LONG = {"max_seq_len": 200, "max_steps": 12}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    rng = random.Random(0)
    rows = [{"text": " ".join(str(rng.randrange(999)) for _ in range(rng.randint(1, 150)))} for _ in range(60)]
    return write_rows(tmp_path_factory.mktemp("long") / "texts.jsonl", rows)


def ramp_over(texts, tokenizer, max_seq_len=200, **flags):
    data = load_data([texts], tokenizer, max_seq_len)
    return RampUpdates(data, data.select(slice(0)), TrainOptions(data_path=[], max_seq_len=max_seq_len, **flags))


def taught(updates):
    """How often each token is the target after each other token."""
    batches = [batch for update in updates for batch in update.batches]
    assert sum(update.num_targets for update in updates) == sum(len(batch.targets) for batch in batches)
    return Counter(pair for b in batches for pair in zip(b.input_ids.tolist(), b.targets.tolist(), strict=True))


def in_the_data(source):
    return Counter(pair for index in range(len(source.train)) for pair in pairwise(source.train[index][0].tolist()))


def longest(source):
    return [max(max(batch.lengths) for batch in update.batches) for update in source.updates(1)]


@pytest.mark.parametrize("flags", [{"batch_size": 4}, {"batch_size": 3, "accumulation_steps": 2, "epochs": 3}])
def test_each_token_is_a_target_once_in_each_epoch(texts, tokenizer, flags):
    source = ramp_over(texts, tokenizer, **flags)
    updates, size = list(source.updates(1)), source.plan.steps_per_epoch
    for first in range(0, len(updates), size):
        assert taught(updates[first : first + size]) == in_the_data(source)
    assert max(len(update.batches) for update in updates) == flags.get("accumulation_steps", 1)


def test_a_run_of_part_of_an_epoch_repeats_nothing_and_has_as_many_tokens_as_without_the_ramp(texts, tokenizer):
    source = ramp_over(texts, tokenizer, batch_size=2, max_steps=20)
    ramped, whole = taught(list(source.updates(1))), taught(list(map(source.whole_update, range(1, 21))))
    assert ramped <= in_the_data(source) and ramped != whole
    assert 0 <= ramped.total() - whole.total() < 32 + 64 + 128  # a piece in each phase


def test_pieces_grow_and_the_first_and_last_updates_are_whole(texts, tokenizer):
    lengths = longest(ramp_over(texts, tokenizer, max_steps=20))
    assert lengths == [200] + [32] * 5 + [64] * 5 + [128] * 5 + [200] * 4
    assert longest(ramp_over(texts, tokenizer, 100, max_steps=20)) == [100] + [32] * 5 + [64] * 5 + [100] * 9


def test_a_long_run_has_the_ramp_of_a_shorter_one(texts, tokenizer, monkeypatch):
    source = ramp_over(texts, tokenizer, epochs=10)
    monkeypatch.setattr(ramp, "MOST_TOKENS", source.summary["train"]["tokens"])
    assert source.whole_steps()[0] == int(0.8 * source.plan.steps_per_epoch) + 1


def test_a_run_that_was_shortened_still_ends_on_whole_samples(texts, tokenizer):
    source = ramp_over(texts, tokenizer, max_steps=100)
    source.plan.revise(2, 12)
    assert longest(source)[-4:] == [32, 200, 200, 200]


def test_a_sample_that_was_only_seen_in_pieces_does_not_set_the_context(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"text": "1 " * 200}] + [{"text": f"{n}"} for n in range(19)])
    flags = {"max_seq_len": 512, "batch_size": 1, "seed": 3}
    assert train(tmp_path / "a", data, length_ramp=False, **flags).facts().max_seq_len > 200
    assert train(tmp_path / "b", data, **flags).facts().max_seq_len == 128


def test_it_resumes_exactly_within_a_phase(tmp_path, texts):
    with interrupted(5):
        train(tmp_path / "b", texts, **LONG)
    assert_same_weights(train(tmp_path / "a", texts, **LONG), train(tmp_path / "b", texts, **LONG))


def test_two_ranks_and_accumulation_match_one_batch(tmp_path, texts):
    flags = TINY | LONG | {"save_dir": tmp_path / "b", "model_name": "Tiny", "batch_size": 1, "accumulation_steps": 2}
    run(script("pretrain.py", texts, *as_flags(flags | {"device": "cpu"}), ranks=2))
    alone = train(tmp_path / "a", texts, batch_size=4, **LONG)
    assert_same_weights(alone, Checkpoint(tmp_path / "b", "Tiny", "Base"), tolerance=1e-3)
