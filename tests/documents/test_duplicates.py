import random

from xihe.documents.duplicates import Duplicates, differences


def chinese(seed, length=400):
    return "".join(map(chr, random.Random(seed).choices(range(0x6000, 0x7000), k=length)))


def checker(near):
    duplicates = Duplicates(near)
    return lambda text: "exact" if duplicates.is_exact(text) else duplicates.near_original(text, "a.txt") and "near"


def test_copies_and_light_edits_are_recognised():
    check = checker(near=True)
    for text in map(chinese, range(30)):
        edited = f"{text[:100]}改{text[101:300]} \n{text[300:]}"
        assert [check(each) for each in (text, text, edited)] == [None, "exact", "near"]


def test_a_shared_template_is_not_a_duplicate():
    check = checker(near=True)
    with_other_figures = [f"{chinese(0)}金额{n}元" for n in range(60)]
    with_other_words = [chinese(1) + chinese(n, 40) for n in range(2, 62)]
    assert not any(map(check, with_other_figures + with_other_words))


def test_near_duplicates_can_be_kept():
    check = checker(near=False)
    assert [check(chinese(0) + end) for end in "甲乙甲"] == [None, None, "exact"]


def test_each_difference_is_shown_with_its_neighbours():
    kept, dropped = (
        "Leave may be taken within five days. 不得转让。",
        "Leave may not be taken within ten days. 可以转让。",
    )
    expected = "'may be' -> 'may not be'; 'within five days. 不得转' -> 'within ten days. 可以转'"
    assert differences(kept, dropped) == expected
