import pytest
from hypothesis import given
from hypothesis import strategies as st

from xihe.documents.chunking import split_text

PIECES = ["水", "模型", "word", "3.14", "。", "！”", "，", ". ", "?", " ", "\n", "\n\n", "……", "🙂", "x" * 40]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=200).map("".join) | st.text()


@given(TEXTS, st.integers(2, 80), st.integers(0, 40))
def test_chunks_are_the_text_in_order_with_only_white_space_between(text, size, min_len):
    rest = text
    for chunk in split_text([text], size, min(min_len, size // 2)):
        assert 0 < len(chunk) <= size and chunk == chunk.rstrip().lstrip("\n")
        gap, found, rest = rest.partition(chunk)
        assert found and not gap.strip()
    assert not rest.strip()


@given(
    st.lists(st.integers(1, 25), min_size=1, max_size=60), st.sampled_from(["。", "！”", "？"]), st.integers(80, 200)
)
def test_chunks_end_with_sentences_and_none_is_short(lengths, end, size):
    text = "".join("字" * length + end for length in lengths)
    chunks = list(split_text([text], size, 20))
    assert "".join(chunks) == text
    assert all(chunk.endswith(end) and len(chunk) >= min(20, len(text)) for chunk in chunks)


def test_a_short_tail_takes_a_sentence_with_it():
    first, second, tail = "甲" * 24 + "。", "乙" * 24 + "。", "完。"
    assert list(split_text([first + second + tail], 50, 20)) == [first, second + tail]


@pytest.mark.parametrize("trap", ["Dr. Li", "pi is 3.14", "J. Smith", "e.g. this", "a.b.com"])
def test_not_every_full_stop_ends_a_sentence(trap):
    second = f"Then came {trap} and some more words."
    assert list(split_text([f"It began. {second}"], len(second), 0)) == ["It began.", second]


def test_a_list_item_keeps_its_number():
    assert list(split_text(["What to pack\n1. A warm coat"], 20, 0)) == ["What to pack", "1. A warm coat"]


def test_a_table_is_cut_between_rows():
    rows = [f"item {n} | {n}.5" for n in range(40)]
    assert [row for chunk in split_text(["\n".join(rows)], 60, 20) for row in chunk.split("\n")] == rows


@given(TEXTS, st.integers(2, 80), st.integers(0, 40), st.integers(1, 50))
def test_the_pieces_that_a_text_comes_in_change_no_cut(text, size, min_len, step):
    pieces, min_len = [text[at : at + step] for at in range(0, len(text), step)], min(min_len, size // 2)
    assert list(split_text(pieces, size, min_len)) == list(split_text([text], size, min_len))


@pytest.mark.parametrize(
    "line",
    [
        "        return x - {n}",
        "\t\t# Count first. Then add {n}",
        "y{n} = a ? b : c",
        'print("Done. Next is {n}")',
        "Pump {n} | Stop it first. Then drain it | 5",
        "| 水泵 {n} | 先断电。再放油 |",
    ],
)
@pytest.mark.parametrize("size", [100, 137, 512])
def test_code_and_rows_keep_their_lines_and_indentation(line, size):
    lines = [line.format(n=n) for n in range(90)]
    assert [line for chunk in split_text(["\n".join(lines)], size, 20) for line in chunk.split("\n")] == lines


def test_wrapped_prose_is_cut_at_a_sentence_not_at_a_line():
    first, second = "Leave is asked for in\nwriting, a week before.", "It may\nnot be carried over."
    assert list(split_text([f"{first} {second}"], 60, 5)) == [first, second]
