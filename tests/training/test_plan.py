import pytest
from hypothesis import given
from hypothesis import strategies as st

from xihe.training.options import TrainOptions
from xihe.training.parallel import Ranks
from xihe.training.plan import Plan


def plan(samples, ranks=1, **settings):
    return Plan(samples, TrainOptions(data_path=["unused"], **settings), Ranks(0, ranks))


def rates(made):
    return [made.learning_rate(step) for step in range(1, made.steps + 1)]


@given(st.integers(1, 200), st.floats(0, 1), st.sampled_from(["wsd", "cosine"]))
def test_the_rate_peaks_at_exactly_the_one_given_and_is_never_zero(steps, warmup, schedule):
    found = rates(plan(10, max_steps=steps, warmup_ratio=warmup, schedule=schedule, learning_rate=5e-4))
    assert max(found) == 5e-4
    assert min(found) > 0


def test_the_schedules_equal_values_worked_by_hand():
    settings = {"warmup_ratio": 0.2, "learning_rate": 6.0}
    assert rates(plan(10, max_steps=10, **settings)) == pytest.approx([3, 6, 6, 6, 6, 5, 4, 3, 2, 1])
    assert rates(plan(10, max_steps=4, schedule="cosine", **settings)) == pytest.approx([6, 4.65, 1.95, 0.6])


@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 4), st.integers(1, 3))
def test_an_epoch_holds_each_sample_once(samples, batch_size, accumulation, ranks):
    made = plan(samples, ranks, batch_size=batch_size, accumulation_steps=accumulation)
    windows = [made.samples_of(step) for step in range(1, made.steps + 1)]
    shares = [
        Ranks(rank, ranks).batches(window, made.options.batch_size) for window in windows for rank in range(ranks)
    ]
    batches = [batch for share in shares for batch in share]
    assert sorted(index for batch in batches for index in batch) == list(range(samples))
    assert max(map(len, batches)) <= batch_size


def test_each_epoch_and_seed_has_its_own_order():
    made, other = plan(20, batch_size=20, epochs=2), plan(20, batch_size=20, seed=1)
    assert (
        len({tuple(order) for order in (range(20), made.samples_of(1), made.samples_of(2), other.samples_of(1))}) == 4
    )


@pytest.mark.parametrize(("batches", "accumulation", "sizes"), [(10, 4, [4, 4, 2]), (3, 8, [3])])
def test_a_short_last_window_is_an_update(batches, accumulation, sizes):
    made = plan(batches, batch_size=1, accumulation_steps=accumulation)
    assert [len(made.samples_of(step)) for step in range(1, made.steps + 1)] == sizes


def test_intervals_count_batches_and_act_at_the_next_update():
    made = plan(40, batch_size=1, accumulation_steps=4)
    assert [step for step in range(1, 11) if made.is_due(step, 14)] == [4, 7, 10]
