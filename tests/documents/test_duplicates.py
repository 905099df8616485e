import random

from xihe.documents.duplicates import Duplicates


def chinese(seed, length=400):
    return "".join(map(chr, random.Random(seed).choices(range(0x6000, 0x7000), k=length)))


def test_copies_and_light_edits_are_recognised():
    duplicates = Duplicates(near=True)
    for text in map(chinese, range(30)):
        edited = f"{text[:100]}改{text[101:300]} \n{text[300:]}"
        assert [duplicates.check(each) for each in (text, text, edited)] == [None, "exact", "near"]


def test_a_shared_template_is_not_a_duplicate():
    duplicates = Duplicates(near=True)
    with_other_figures = [f"{chinese(0)}金额{n}元" for n in range(60)]
    with_other_words = [chinese(1) + chinese(n, 40) for n in range(2, 62)]
    assert not any(map(duplicates.check, with_other_figures + with_other_words))


def test_near_duplicates_can_be_kept():
    duplicates = Duplicates(near=False)
    assert [duplicates.check(chinese(0) + end) for end in "甲乙甲"] == [None, None, "exact"]
