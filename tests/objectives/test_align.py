from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.families import import_family
from tests.support import SMOL, write_rows
from xihe.dataset import load_data
from xihe.hf.models import load_tokenizer
from xihe.objectives.alignment import END, AlignedDataset, align

TEXT = "你好🙂 123"


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(SMOL)


def covered(first, second):
    return [
        tuple(b"".join(side[i] for i in group) for side, group in zip((first, second), pair, strict=True))
        for pair in align(first, second)
    ]


def test_two_real_tokenizers_that_split_characters_differently(tokenizer, smol):
    ours = [tokenizer.token_bytes[token] for token in tokenizer.encode(TEXT)]
    theirs = [smol.token_bytes[token] for token in smol.encode(TEXT)]
    groups = covered(ours, theirs)
    assert len(ours) != len(theirs) and len(groups) >= 6
    assert all(a == b for a, b in groups) and b"".join(a for a, _ in groups).decode() == TEXT


@given(
    st.binary(min_size=1, max_size=30).map(lambda text: b"x" + text),
    st.sets(st.integers(1, 30)),
    st.sets(st.integers(1, 30)),
)
def test_groups_end_exactly_where_both_sides_cut(text, ours, theirs):
    def split(cuts):
        cuts = [0, *sorted(cut for cut in cuts if cut < len(text)), len(text)]
        return [text[start:end] for start, end in pairwise(cuts)]

    assert covered(split(ours), split(theirs)) == [(piece, piece) for piece in split(ours & theirs)]


def test_a_space_that_one_side_adds_is_ignored_and_a_real_difference_ends_the_groups():
    assert covered([b"Hi", b" you", END], [b" H", b"i", b" you", END]) == [(b"Hi", b" Hi"), (b" you",) * 2, (END,) * 2]
    assert covered([b"a", b"b", b"c"], [b"a", b"B", b"c"]) == [(b"a", b"a")]
    assert covered([b"a", b"bc", END], [b"a", b"b"]) == [(b"a", b"a")]


@pytest.mark.parametrize(("max_seq_len", "context"), [(512, 512), (36, 512), (512, 66), (512, 5)])
def test_paired_positions_have_read_the_same_answer_text(tmp_path, tokenizer, smol, max_seq_len, context):
    """Only the teacher's template adds a system turn, and the first row is dropped by the student alone."""
    turns = [{"content": text} for text in ("Hi", TEXT, "More?", "\nIt is 龘 here.")]
    rows = [
        {"conversations": [{"content": "so " * 600}, {"content": "x"}]},
        {"conversations": turns},
        {"conversations": turns[2:]},
    ]
    data = load_data([write_rows(tmp_path / "chats.jsonl", rows)], tokenizer, max_seq_len)
    batch = AlignedDataset.of(data, tokenizer, smol, context, False).batch([1, 0])

    def answer_so_far(side, table, position):
        return b"".join(table[token] for token in side.input_ids[: position + 1]).rpartition(b"assistant\n")[2]

    ours = [answer_so_far(batch, tokenizer.token_bytes, at) for at in batch.target_at[batch.paired]]
    assert ours == [answer_so_far(batch.teacher, smol.token_bytes, at) for at in batch.teacher.target_at]
    assert max(batch.teacher.lengths) <= context
    assert (TEXT.encode() in ours) == (context > 5)  # the position that predicts the stop token


def test_an_answer_that_only_one_template_keeps_is_paired_with_no_other(tmp_path, tokenizer):
    """Qwen3's template drops an earlier answer's reasoning, which makes that answer context for the teacher alone."""
    teacher = import_family("qwen3", tmp_path).tokenizer()
    said = [{"role": "assistant", "reasoning_content": "Think.", "content": text} for text in ("One, two.", "Paris.")]
    question = {"role": "user", "content": "Say hello."}
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": [question, said[0], question, said[1]]}])
    batch = AlignedDataset.of(load_data([path], tokenizer, 512), tokenizer, teacher, 512, False).batch([0])
    ours = [tokenizer.decode(batch.input_ids[: at + 1].tolist()) for at in batch.target_at[batch.paired]]
    assert all("One, two." in text for text in ours) and ours[-1].endswith("Paris.")
