import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.support import TINY, write_rows
from xihe.dataset import load_data
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.training import embeddings
from xihe.training.embeddings import init_from_counts, pair_information
from xihe.training.objective import evaluate, next_token_loss

SUBJECTS, VERBS = [" he", " she", " we", " they"], [" can", " will", " had", " did"]


@pytest.fixture
def sentences(tmp_path, tokenizer):
    rng = random.Random(0)
    rows = [{"text": "".join(f"{rng.choice(SUBJECTS)}{rng.choice(VERBS)} not." for _ in range(9))} for _ in range(40)]
    return load_data([write_rows(tmp_path / "d.jsonl", rows)], tokenizer, 64)


def test_the_information_equals_a_value_worked_by_hand(tmp_path, tokenizer):
    data = load_data([write_rows(tmp_path / "d.jsonl", [{"text": " he can he will"}])], tokenizer, 2)
    he, can = tokenizer.encode(" he can")
    matrix = pair_information(data, tokenizer.vocab_size)
    assert len(matrix.values()) == 5  # of the five pairs, two begin with " he" and one ends with " can"
    assert (matrix[he, can], matrix[can, can]) == (pytest.approx(math.log1p(1 / (2 * 1 / 5) / 3)), 0)


def test_a_large_corpus_is_counted_in_part(sentences, monkeypatch):
    monkeypatch.setattr(embeddings, "MOST_TOKENS", 1)
    assert len(pair_information(sentences, 6400).values()) <= len(sentences[0][0]) - 1 - 8  # " not." repeats


@pytest.mark.parametrize("tied", [True, False])
def test_tokens_that_are_used_alike_start_alike_and_the_model_predicts_from_the_start(sentences, tokenizer, tied):
    torch.manual_seed(0)
    model = XiheForCausalLM(XiheConfig(**TINY, tie_word_embeddings=tied))
    before = evaluate(model, sentences, next_token_loss, 8)["loss"]
    init_from_counts(model, sentences)
    vectors = F.normalize(model.embed_tokens.weight.detach())
    subjects, verbs = (vectors[tokenizer.encode("".join(words))] for words in (SUBJECTS, VERBS))
    assert (subjects @ subjects.T).min() > 0.8 and (subjects @ verbs.T).abs().max() < 0.3
    assert len(vectors.unique(dim=0)) == len(vectors)  # unseen tokens too
    assert evaluate(model, sentences, next_token_loss, 8)["loss"] < before - 1


def test_a_model_may_be_wider_than_its_vocabulary():
    left, right = embeddings.factorize(torch.eye(3).to_sparse(), 8)
    torch.testing.assert_close(left @ right.T, torch.eye(3), atol=1e-5, rtol=0)
