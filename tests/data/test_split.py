import numpy as np
import pytest

from xihe.base.errors import UserError
from xihe.data.split import hold_out


def hashes(count, seed=0):
    return np.random.default_rng(seed).integers(2**63, size=count, dtype=np.uint64)


def test_about_one_percent_is_held_out_in_whole_documents():
    origins = np.repeat(hashes(1000), np.random.default_rng(0).integers(1, 8, 1000))
    held = hold_out(origins, hashes(len(origins), seed=1), None)
    assert held.sum() == round(len(origins) / 100)
    assert not set(origins[held]) & set(origins[~held])


def test_the_default_is_capped_but_a_ratio_is_not():
    samples = hashes(100_000)
    assert [hold_out(samples, samples, ratio).sum() for ratio in (None, 0.1, 0)] == [256, 10_000, 0]


@pytest.mark.parametrize("documents", [1, 3000])
def test_duplicates_stay_on_one_side(documents):
    digests = np.concatenate([hashes(2000), hashes(2000)[:1000]])
    held = hold_out(np.resize(hashes(documents, seed=1), 3000), digests, 0.1)
    assert held.any()
    assert not set(digests[held]) & set(digests[~held])


def test_one_long_document_gives_its_tail():
    assert np.flatnonzero(hold_out(np.zeros(1000, np.uint64), hashes(1000), None)).tolist() == list(range(990, 1000))


def test_few_distinct_samples_are_all_trained_on_unless_asked(capsys):
    samples = np.tile(hashes(499), 4)
    assert not hold_out(samples, samples, None).any()
    assert "under 500 distinct" in capsys.readouterr().err
    assert hold_out(samples, samples, 0.1).sum() == 200


def test_a_split_that_would_leave_nothing_to_train_on_is_refused():
    with pytest.raises(UserError, match="--val_ratio 0"):
        hold_out(np.zeros(16, np.uint64), np.zeros(16, np.uint64), 0.5)
