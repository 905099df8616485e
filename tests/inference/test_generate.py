import pytest
import torch

from tests.support import MOE, random_model
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding, GreedyByDefault, is_greedy

PROMPTS = [[5, 9, 2], list(range(20, 31))]


@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_greedy_replies_equal_those_made_without_a_cache(kind):
    model = random_model(**kind)
    for reply in generate(model, PROMPTS, Decoding(decode_strategy="greedy", max_new_tokens=10), []):
        logits = model(torch.tensor(reply.prompt + reply.tokens)).logits
        assert reply.tokens == logits[len(reply.prompt) - 1 : -1].argmax(dim=1).tolist()
        assert (len(reply.tokens), reply.finish) == (10, "length")


def test_each_reply_in_a_batch_equals_its_solo_reply_even_when_one_stops_early():
    model, decoding = random_model(), Decoding(max_new_tokens=12, seed=3, temperature=1.0)
    first, second = generate(model, PROMPTS, decoding, [])
    stop = set(first.tokens[:6]) - set(second.tokens)
    together = generate(model, PROMPTS, decoding, stop)
    assert together == [generate(model, [prompt], decoding, stop)[0] for prompt in PROMPTS]
    assert together[0].finish == "stop"
    assert len(together[0].tokens) < len(together[1].tokens)


def test_a_seed_repeats_and_no_seed_does_not():
    model = random_model()
    a, b, c, d, e = (generate(model, PROMPTS, Decoding(max_new_tokens=30, seed=n), []) for n in (1, 1, 2, None, None))
    assert a == b != c
    assert d != e


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-9}])
def test_the_limits_of_sampling_are_greedy(settings):
    model, greedy = random_model(), Decoding(decode_strategy="greedy", max_new_tokens=5)
    assert generate(model, PROMPTS, Decoding(max_new_tokens=5, **settings), []) == generate(model, PROMPTS, greedy, [])


@pytest.mark.parametrize(
    ("flags", "greedy"),
    [({}, True), ({"temperature": 0.7}, False), ({"top_k": 5}, False), ({"decode_strategy": "sample"}, False)],
)
def test_a_sampling_flag_is_not_ignored_where_greedy_is_the_default(flags, greedy):
    assert is_greedy(GreedyByDefault(**flags)) == greedy
