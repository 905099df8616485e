from collections import Counter

import pytest

from tests.support import write_rows
from xihe.base.errors import UserError
from xihe.dataset import train_and_validation
from xihe.training.options import RunOptions


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "general").mkdir()
    for name in ("general/a", "general/b", "own"):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name[0]} {name} {n}"} for n in range(40)])
    return [f"{tmp_path / 'general'},{tmp_path / 'own.jsonl'}"]


def texts(data, tokenizer):
    return Counter(tokenizer.decode(data[index][0].tolist()) for index in range(len(data)))


def test_weights_repeat_and_thin_each_source_after_the_split(sources, tokenizer):
    plain, held = (
        texts(part, tokenizer)
        for part in train_and_validation("text", tokenizer, RunOptions(data_path=sources, val_ratio=0.2))
    )
    options = RunOptions(data_path=sources, val_ratio=0.2, data_weights="0.25, 2.5")
    mixed, also_held = (texts(part, tokenizer) for part in train_and_validation("text", tokenizer, options))
    assert also_held == held and not mixed.keys() & held.keys()
    for letter, weight, repeats in (("g", 0.25, {1}), ("o", 2.5, {2, 3})):
        counts = [count for text, count in mixed.items() if text[0] == letter]
        assert (sum(counts), set(counts)) == (round(weight * sum(text[0] == letter for text in plain)), repeats)


def test_pairs_are_weighted_too(tmp_path, tokenizer):
    files = [write_rows(tmp_path / f"{q}.jsonl", [{"prompt": q, "chosen": q, "rejected": "x"}]) for q in "ab"]
    pairs, _ = train_and_validation("pair", tokenizer, RunOptions(data_path=files, data_weights="1,3"))
    assert tokenizer.decode(pairs.batch(range(len(pairs))).targets.tolist()) == "abbbxxxx"


@pytest.mark.parametrize("typed", ["1", "1,2,3", "1,0", "1,x", "1,nan", "1,1e9"])
def test_wrong_weights_are_refused(sources, tokenizer, typed):
    with pytest.raises(UserError, match="needs 2 number"):
        train_and_validation("text", tokenizer, RunOptions(data_path=sources, data_weights=typed))
