import textwrap

import pytest

from xihe.documents.pages import join_pages
from xihe.documents.reading_order import Box, lines_in_order
from xihe.documents.reflow import join_lines

CHINESE = "黄河发源于青藏高原，流经九个省区之后注入渤海。"
CHINESE += "它的中游穿过黄土高原，带走了大量泥沙，所以下游的河床逐年抬高，形成了地上河。"
ENGLISH = (
    "The river rises on the plateau and crosses nine provinces before it meets the sea, and on its way it takes up "
)
ENGLISH += "so much silt that the bed of its lower course now stands above the fields on either side."
BODIES = ["春天播种。", "夏天除草。", "秋天收割。", "冬天休息。", "来年再种。"]


@pytest.mark.parametrize(("text", "columns"), [(CHINESE, 17), (CHINESE, 26), (ENGLISH, 45), (ENGLISH, 72)])
def test_wrapped_lines_are_rejoined_and_a_heading_is_not(text, columns):
    assert join_lines(f"Rivers\n{textwrap.fill(text, columns)}") == f"Rivers\n{text}"


def test_only_the_typesetters_hyphen_goes():
    text = "A well-made road runs beside the moun-\ntain stream, and ends at an old but well-\nmade bridge."
    assert (
        join_lines(text) == "A well-made road runs beside the mountain stream, and ends at an old but well-made bridge."
    )


@pytest.mark.parametrize(
    "text",
    [
        "床前明月光，\n疑是地上霜。\n举头望明月，\n低头思故乡。",
        "See below.\n- the first thing that has to be packed\n- the second thing that has to be packed",
        "See below.\n```\nresult = compute(first_value, second)\nprint(result, first_value, second)\n```",
        "See below.\nCountry Population Area Capital\nAustria 8.9 83,879 Vienna, Wien\nBelgium 11.5 30,689 Brussels",
    ],
)
def test_breaks_that_the_writer_meant_stay(text):
    assert join_lines(text) == text


@pytest.mark.parametrize(
    "page",
    ["农事手册\n{body}\n{n}", "农事手册 {n} / 57\n{body}", "{body}\n内部资料\n第 {n} 页 共 9 页", "- {n} -\n{body}"],
)
@pytest.mark.parametrize("count", [2, 5])
def test_running_lines_and_page_numbers_go(page, count):
    pages = [page.format(body=body, n=n) for n, body in enumerate(BODIES[:count], 7)]
    assert join_pages(pages) == "\n".join(BODIES[:count])


@pytest.mark.parametrize("page", ["Chapter {n}\n{body}", "这是第{n}页的内容。", "The price on this day was {n}."])
def test_text_that_counts_along_with_the_pages_stays(page):
    pages = [page.format(body=body, n=n) for n, body in enumerate(BODIES, 1)]
    assert join_pages(pages) == "\n".join(pages)


def test_copies_of_a_page_are_not_each_others_headers():
    assert join_pages([BODIES[0]] * 3).count(BODIES[0]) == 3


def test_a_sentence_goes_on_over_the_page_and_loses_its_gaps():
    assert join_pages([f"{CHINESE[:5]} {CHINESE[5:30]}\n1", f"{CHINESE[30:]}\n2"]) == CHINESE


def grid(texts):
    return [
        Box(110 * x, 12 * y, 110 * x + 100, 12 * y + 10, t) for y, row in enumerate(texts) for x, t in enumerate(row)
    ]


def test_prose_is_read_down_its_columns_and_a_table_across():
    left, right = ([f"line {n} of the column on the {side}" for n in range(4)] for side in ("left", "right"))
    title = Box(40, -30, 170, -15, "Title")
    assert list(lines_in_order([*grid(zip(left, right, strict=True)), title])) == ["Title", *left, *right]
    table = [("名称", "数量"), ("苹果", "3"), ("梨", "5")]
    assert list(lines_in_order(grid(table))) == ["名称 | 数量", "苹果 | 3", "梨 | 5"]
