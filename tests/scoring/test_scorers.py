"""Each scorer against values worked out by hand."""

import pytest

from xihe.scoring.scorers import exact_match, f1, json_fields, json_match, number_match


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        (" Card_Arrival.\n", "card_arrival", True),
        ("ＡＢ  c。", "ab c", True),
        ("<think>\nB?\n</think>\n\nA", "A", True),
        ("<think>A", "A", False),
        ("card_arrival or not", "card_arrival", False),
        ("北 京", "北京", True),
        ("10²", "102", False),
        ("C", "C++", False),
        ("5", "-5", False),
        ("35", "3.5", False),
        ("", "A", False),
        ("", ".", False),
    ],
)
def test_exact_match(answer, reference, right):
    assert exact_match(answer, reference) == right


@pytest.mark.parametrize(
    ("answer", "reference", "share"),
    [
        ("the red red cat", "Red cat!", 2 * 2 / 6),
        ("北京大学", "北京市", 2 * 2 / 7),
        ("用Python写", "python", 2 * 1 / 4),
        ("3.5 km", "3 km", 2 * 1 / 4),
        ("C#", "C++", 0),
        ("5", "-5", 0),
        ("नमस्ता", "नमस्ते", 0),
        ("", "cat", 0),
        ("?", "?", 1),
    ],
)
def test_f1_counts_words_and_chinese_characters(answer, reference, share):
    assert f1(answer, reference) == pytest.approx(share)


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ("3 + 4 = 7.", "7", True),
        ("7, not 8", "7", False),
        ("It costs $1,200.", "So 600 x 2 = 1200\n#### 1200.0", True),
        ("答案是１２个", "12", True),
        ("答案是-3", "-3", True),
        ("−3", "3", False),
        ("-$5", "-5", True),
        ("pages 3-5", "5", True),
        ("1,2,3", "3", True),
        ("1/2", "0.5", True),
        (".5", "0.5", True),
        (r"\frac{1}{2}", "0.5", True),
        ("25 m²", "25", True),
        ("–5", "-5", True),
        ("1/0", "1", False),
        ("4.3333", "4.333333333", True),
        ("13/3", "4.333333333", True),
        ("4.3", "4.333333333", False),
        ("0.00002", "0.00001", False),
        ("100000000000000001", "100000000000000000", False),
        ("9" * 5000, "9", False),
        ("none", "0", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_number_match_takes_the_last_number(answer, reference, right):
    assert number_match(answer, reference) == right


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ('{"b":2.0,"a":[1]}', '{"a": [1], "b": 2}', True),
        ('Here:\n```json\n{"a": 1}\n```', '{"a": 1}', True),
        ("{}", "{}", True),
        ("", "{}", False),
        ("[]", "{}", False),
        ('{"a": true}', '{"a": 1}', False),
        ('{"a": "1"}', '{"a": 1}', False),
        ('{"a": [2, 1]}', '{"a": [1, 2]}', False),
        ('{"a": 1, "b": null}', '{"a": 1}', False),
        ('{"a": 2, "a": 1}', '{"a": 1}', False),
        ('{"a": 1} and more', '{"a": 1}', False),
        ("[" * 100_000, "[]", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_match(answer, reference, right):
    assert json_match(answer, reference) == right


def test_a_field_is_wrong_if_it_differs_is_missing_or_is_made_up():
    wanted = {"a": True, "b": False, "c": False, "d": False}
    assert json_fields('{"a": 1, "b": 1, "d": 1}', '{"a": 1, "b": 2, "c": null}') == wanted
    assert json_fields("not JSON", '{"a": 1}') == {"a": False}
