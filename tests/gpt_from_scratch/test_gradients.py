import numpy as np
import pytest

from benchmarks.numpy_gpt import TorchGPT, random_batch
from gpt_from_scratch.backend import choose_backend, to_numpy
from gpt_from_scratch.model import GPT, Batch, Config, init_params
from gpt_from_scratch.ops import cross_entropy, dropout
from gpt_from_scratch.optim import AdamW, accumulate_gradients, learning_rate, train_step


def masked_batch(config, seed=0):
    """Answers of 1, 3, 7 and 16 tokens."""
    batch = random_batch(config, 4, seed)
    return batch._replace(supervised=batch.positions >= np.array([[15], [13], [9], [0]]))


def as_ours(name, tensor):
    array = tensor.detach().numpy()
    return array if name.endswith("_emb") else array.T


@pytest.mark.parametrize("dropout_rate", [0, 0.3])
def test_every_gradient_matches_finite_differences(model, dropout_rate):
    model.dropout_rate = dropout_rate
    batch = masked_batch(model.config)
    batch.positions[3, 5:] -= 5  # a second chat in the window
    model.loss(batch, np.random.default_rng(1))[1](1.0)
    for name, param in model.params.items():
        measured = np.empty_like(param)
        for index, value in np.ndenumerate(param.copy()):
            losses = []
            for param[index] in (value + 1e-5, value - 1e-5):
                losses.append(model.loss(batch, np.random.default_rng(1))[0])
            param[index] = value
            measured[index] = (losses[0] - losses[1]) / 2e-5
        assert measured.any()
        np.testing.assert_allclose(model.grads[name], measured, rtol=1e-6, atol=1e-7, err_msg=name)


def test_every_gradient_matches_autograd(model):
    reference, batch = TorchGPT(model.config, model.params, 0), masked_batch(model.config)
    loss = reference.loss(batch)
    loss.backward()
    assert accumulate_gradients(model, [batch]) == pytest.approx(loss.item(), abs=1e-12)
    for name, grad in model.grads.items():
        np.testing.assert_allclose(grad, as_ours(name, reference.params[name].grad), rtol=0, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(("max_norm", "tolerance"), [(1e9, 1e-8), (0.5, 1e-6)])  # torch clips by norm + 1e-6
def test_twenty_adamw_steps_match_pytorch(model, max_norm, tolerance):
    reference, optimizer = TorchGPT(model.config, model.params, 0.1), AdamW(model.params, 0.1)
    for step in range(1, 21):
        batch, lr = masked_batch(model.config, step), learning_rate(step, 20, 5, 1e-2, 1e-3)
        loss = train_step(model, optimizer, [batch], lr, max_norm)
        assert loss == pytest.approx(reference.train_step(batch, lr, max_norm), abs=tolerance)
    for name, param in model.params.items():
        np.testing.assert_allclose(param, as_ours(name, reference.params[name]), rtol=0, atol=tolerance, err_msg=name)


def test_the_gradient_does_not_depend_on_how_a_batch_is_split(model):
    batch = masked_batch(model.config)
    loss = accumulate_gradients(model, [batch])
    unsplit = {name: grad.copy() for name, grad in model.grads.items()}
    rows = [Batch(*(field[row : row + 1] for field in batch)) for row in range(4)]
    assert accumulate_gradients(model, rows) == pytest.approx(loss, abs=1e-12)
    for name, grad in model.grads.items():
        np.testing.assert_allclose(grad, unsplit[name], rtol=0, atol=1e-12)


def test_chats_in_one_window_do_not_see_each_other(model):
    batch = random_batch(model.config, 1)
    batch.positions[:, 7:] -= 7
    first, second = (Batch(*(field[:, part] for field in batch)) for part in (slice(7), slice(7, None)))
    assert model.loss(batch)[0] == pytest.approx(model.loss(first)[0] + model.loss(second)[0], abs=1e-12)


@pytest.mark.parametrize("cuts", [[], [7], range(1, 16)])
def test_the_cache_gives_the_logits_of_training(model, cuts):
    batch, cache = random_batch(model.config, 1), model.new_cache()
    for piece in np.split(batch.tokens[0], cuts):
        logits = model.next_logits(piece.tolist(), cache)
        last = cache[0].length - 1
        expected, _ = model.loss(batch._replace(supervised=batch.positions == last))
        assert np.logaddexp.reduce(logits) - logits[batch.targets[0, last]] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("shape", "count"), [((192, 4, 6), 3_352_704), ((256, 6, 8), 6_836_224)])
def test_the_two_documented_shapes_have_their_parameter_counts(shape, count):
    assert sum(value.size for value in init_params(Config(8000, 192, *shape), 0).values()) == count


def test_float32_is_never_upcast(model):
    model = GPT(model.config, init_params(model.config, 0), dropout_rate=0.1)
    batch = masked_batch(model.config)
    mask = np.broadcast_to(model.causal_mask, (4, 16, 16))
    assert model._body(batch.tokens, batch.positions, mask, np.random.default_rng(0))[0].dtype == np.float32


def test_dropout_keeps_the_mean_and_needs_a_generator():
    y, _ = dropout(np.ones(100_000), 0.25, np.random.default_rng(0))
    assert ((y == 0).mean(), y.mean()) == pytest.approx((0.25, 1), abs=0.01)
    assert dropout(y, 0.25, None)[0] is y


def test_huge_logits_give_a_finite_loss():
    assert cross_entropy(np.array([[1000, 0]], np.float32), np.array([1]))[0] == 1000


def test_the_schedule_peaks_and_ends_at_the_given_learning_rates():
    assert [learning_rate(step, 110, 10, 1.0, 0.1) for step in (1, 10, 60, 110)] == pytest.approx([0.1, 1, 0.55, 0.1])


@pytest.mark.gpu
def test_cupy_matches_numpy(model):
    if (xp := choose_backend("auto")) is np:
        pytest.skip("needs CuPy and a GPU")
    on_gpu = GPT(model.config, model.params, xp, dropout_rate=0.1)
    batch = masked_batch(model.config)
    batch.positions[3, 5:] -= 5
    losses = [train_step(each, AdamW(each.params, 0.1), [batch], 1e-2, 1.0) for each in (model, on_gpu)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-9)
    for name in model.params:
        np.testing.assert_allclose(to_numpy(on_gpu.grads[name]), model.grads[name], rtol=0, atol=1e-9)
    logits = [to_numpy(each.next_logits([2, 5, 7], each.new_cache())) for each in (model, on_gpu)]
    np.testing.assert_allclose(*logits, rtol=0, atol=1e-6)
    assert on_gpu.loss(batch, xp.random.default_rng(0))[0] != pytest.approx(on_gpu.loss(batch)[0])
