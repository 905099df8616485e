import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import MOE, TINY, random_model
from xihe.base.errors import UserError
from xihe.model import XiheConfig
from xihe.training.shapes import candidate_shapes, count_parameters, training_flops


@pytest.mark.parametrize("kind", [{}, {"tie_word_embeddings": False}, MOE, MOE | {"num_shared_experts": 0}])
def test_the_count_is_that_of_the_real_model(kind):
    model = random_model(**kind)
    assert count_parameters(model.config) == sum(weight.numel() for weight in model.parameters())


def test_the_arithmetic_is_what_torch_counts_less_the_hidden_half_of_attention():
    model, length = random_model().train(), 32  # one block of the written-out attention, which torch can count
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)).logits.sum().backward()
    hidden_half = 6 * TINY["num_hidden_layers"] * TINY["hidden_size"] * length
    assert training_flops(model.config, length) == counter.get_total_flops() / length - hidden_half


def test_the_candidates_hold_the_usual_shapes_and_come_within_a_tenth_of_any_size():
    shapes = candidate_shapes({})
    assert XiheConfig() in shapes and {shape.head_dim for shape in shapes} == {64}
    assert 105_603_840 in (counts := list(map(count_parameters, shapes)))
    for size in (5e6, 2e7, 1e8, 3e8, 1e9, 7e9):
        assert min(abs(count / size - 1) for count in counts) < 0.1


@pytest.mark.parametrize(
    "given", [{"hidden_size": 200}, {"num_hidden_layers": 40}, {"num_attention_heads": 3}, {"num_key_value_heads": 4}]
)
def test_every_candidate_keeps_what_was_given(given):
    shapes = candidate_shapes(given)
    assert len(shapes) > 10 and all(given.items() <= vars(shape).items() for shape in shapes)


def test_flags_that_no_shape_can_have_are_refused():
    with pytest.raises(UserError, match="cannot be built: hidden_size"):
        candidate_shapes({"hidden_size": 100, "num_attention_heads": 3})
