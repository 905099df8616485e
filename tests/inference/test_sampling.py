import pytest
import torch
import transformers
from scipy.stats import chisquare

from xihe.base.errors import UserError
from xihe.inference.sampling import Decoding, Sampler, choose_tokens

VOCABULARY = 700  # more than two blocks, and the last one not full


def random_logits(*rows, seed=0):
    return 2.5 * torch.randn(*rows, VOCABULARY, generator=torch.Generator().manual_seed(seed))


def choose(logits, sampler, prompt=(0,), answer=()):
    return choose_tokens(logits[None].clone(), [sampler], [(prompt, answer)])[0]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty"),
    [(0.7, 0, 0.9, 1), (1, 0, 1, 1), (1.5, 5, 1, 1.3), (1, 9, 0.6, 2), (2, 0, 0.3, 1), (1, 10**9, 0.8, 1)],
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p, penalty):
    logits, draws = random_logits(), 20_000
    context = [*logits.topk(2).indices.tolist(), 3, 3, int(logits.argmin())]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
            transformers.TemperatureLogitsWarper(float(temperature)),
            transformers.TopKLogitsWarper(top_k or VOCABULARY),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = draws * processors(torch.tensor([context]), logits[None].clone())[0].double().softmax(dim=0)
    sampler = Sampler(Decoding(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=penalty, seed=0))
    tokens = choose_tokens(logits.repeat(draws, 1), [sampler] * draws, [(context[:3], context[3:])] * draws)
    found = torch.tensor(tokens).bincount(minlength=VOCABULARY).double()

    assert not found[expected == 0].any()
    is_common, is_rare = expected >= 5, (expected > 0) & (expected < 5)  # the test needs the rare ones pooled
    found, expected = ([*x[is_common], *[x[is_rare].sum()] * bool(is_rare.any())] for x in (found, expected))
    assert len(found) > 1 and chisquare(found, expected).pvalue > 0.001


def test_each_row_has_its_own_settings_and_random_numbers():
    settings = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.2}, {"temperature": 2, "top_p": 1}, {"top_k": 90}] * 4
    together, alone = ([Sampler(Decoding(seed=at, **one)) for at, one in enumerate(settings)] for _ in range(2))
    for step in range(5):
        logits = random_logits(len(settings), seed=step)
        expected = [choose(row, sampler) for row, sampler in zip(logits, alone, strict=True)]
        assert choose_tokens(logits, together, [([0], [])] * len(settings)) == expected


def test_answers_under_one_seed_differ_by_their_index():
    tokens = [choose(torch.zeros(VOCABULARY), Sampler(Decoding(seed=7), index)) for index in (0, 1, 2, 0)]
    assert len(set(tokens)) == 3 and tokens[0] == tokens[3]


def test_rounding_of_the_logits_does_not_change_a_draw():
    logits, contexts = random_logits(4000) / 3, [([0], [])] * 4000
    exact, rounded = (
        choose_tokens(scores, [Sampler(Decoding(seed=0, top_p=1))] * 4000, contexts)
        for scores in (logits.clone(), logits + 1e-5 * random_logits(4000, seed=1))
    )
    assert exact == rounded


@pytest.mark.parametrize(
    ("settings", "bias", "winner"),
    [
        ({}, {}, 0),
        ({"frequency_penalty": 0.4}, {}, 1),  # 5 - 3 x 0.4, 4.5 - 0.4, 3.9
        ({"frequency_penalty": 0.2}, {}, 0),
        ({"presence_penalty": 1.0}, {}, 0),  # 4, 3.5, 3.9: the prompt does not count
        ({"presence_penalty": 1.2}, {}, 2),
        ({}, {3: 5.1}, 3),
        ({"presence_penalty": 1.2}, {1: 0.7}, 1),
        ({"repetition_penalty": 2.0}, {3: 2.6}, 3),  # 2.5, 2.25, 1.95, 2.6
    ],
)
def test_openais_penalties_and_bias_as_worked_out_by_hand(settings, bias, winner):
    sampler = Sampler(Decoding(temperature=0, **settings), logit_bias=bias)
    assert choose(torch.tensor([5, 4.5, 3.9, 0]), sampler, prompt=[2], answer=[0, 0, 1, 0]) == winner


@pytest.mark.parametrize("temperature", [0, 1e-300, 1, 1e30])
def test_only_tokens_that_the_constraint_allows_are_chosen(temperature):
    class Odd(list):
        accept = list.append

        def allowed(self):
            return torch.arange(VOCABULARY) % 2 == 1

    sampler = Sampler(Decoding(temperature=temperature, top_k=600, seed=0), constraint=Odd())
    tokens = choose_tokens(random_logits(200), [sampler] * 200, [([0], [])] * 200)
    assert sampler.constraint == tokens and all(token % 2 and token < VOCABULARY for token in tokens)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error_and_not_an_answer(bad):
    with pytest.raises(UserError, match="not finite"):
        choose(random_logits().index_fill(0, torch.tensor(300), bad), Sampler(Decoding(temperature=0)))
