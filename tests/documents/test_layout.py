import textwrap

import pytest

from xihe.data.characters import width
from xihe.documents.boxes import Box, Page
from xihe.documents.pages import join_pages
from xihe.documents.reading_order import lines_in_order

CHINESE = "黄河发源于青藏高原，流经九个省区之后注入渤海。"
CHINESE += "它的中游穿过黄土高原，带走了大量泥沙，所以下游的河床逐年抬高，形成了地上河。"
ENGLISH = (
    "The river rises on the plateau and crosses nine provinces before it meets the sea, and on its way it takes up "
)
ENGLISH += "so much silt that the bed of its lower course now stands above the fields on either side."
BODIES = ["春天播种。", "夏天除草。", "秋天收割。", "冬天休息。", "来年再种。"]


def page(body, header="", footer=""):
    """Type of 10 points on a page 800 high."""
    boxes = [
        Box(50, top + 12 * row, 50 + 5 * width(line), top + 12 * row + 10, line, 10)
        for text, top in ((header, 30), (body, 200), (footer, 750))
        for row, line in enumerate(text.splitlines())
    ]
    return Page(boxes, 800)


def text_of(pages):
    return join_pages(pages, pytest.fail)


def joined(text):
    return text_of([page(text)])


@pytest.mark.parametrize(("text", "columns"), [(CHINESE, 17), (CHINESE, 26), (ENGLISH, 45), (ENGLISH, 72)])
def test_wrapped_lines_are_rejoined_and_a_heading_is_not(text, columns):
    assert joined(f"Rivers\n{textwrap.fill(text, columns)}") == f"Rivers\n{text}"


def test_only_the_typesetters_hyphen_goes():
    text = "A well-made road runs beside the moun-\ntain stream, and ends at an old but well-\nmade bridge."
    assert joined(text) == "A well-made road runs beside the mountain stream, and ends at an old but well-made bridge."


@pytest.mark.parametrize(
    "text",
    [
        "床前明月光，\n疑是地上霜。\n举头望明月，\n低头思故乡。",
        "See below.\n- the first thing that has to be packed\n- the second thing that has to be packed",
        "See below.\nAddress: 12 Harbour Road, Leith\nTelephone: 0131 496 0000",
    ],
)
def test_breaks_that_the_writer_meant_stay(text):
    assert joined(text) == text


@pytest.mark.parametrize(
    ("header", "footer"),
    [("农事手册", "{n}"), ("农事手册 {n} / 57", ""), ("", "内部资料\n第 {n} 页 共 9 页"), ("- {n} -", "")],
)
@pytest.mark.parametrize("count", [2, 5])
def test_running_lines_and_page_numbers_go(header, footer, count):
    pages = [page(body, header.format(n=n), footer.format(n=n)) for n, body in enumerate(BODIES[:count], 7)]
    assert text_of(pages) == "\n".join(BODIES[:count])


@pytest.mark.parametrize("line", ["Chapter {n}", "这是第{n}页的内容。", "The price on this day was {n}."])
def test_text_that_counts_along_with_the_pages_stays(line):
    texts = [(line.format(n=n), body) for n, body in enumerate(BODIES, 1)]
    assert text_of([page(body, top) for top, body in texts]) == "\n".join(map("\n".join, texts))


def test_a_title_that_opens_every_slide_stays():
    title = Box(50, 30, 150, 54, "农事手册", 24)
    pages = [Page([title, *page(body * 2).boxes], 800) for body in BODIES]
    assert text_of(pages).count("农事手册") == len(BODIES)


def test_a_header_that_names_its_section_goes():
    names = ["Sowing", "Weeding", "Harvest"]
    pages = [
        Page([Box(50, 150, 150, 166, name, 16), *page(body * 3, name.upper()).boxes], 800)
        for name, body in zip(names, BODIES, strict=False)
    ]
    assert text_of(pages).split("\n")[::2] == names


def test_copies_of_a_page_are_not_each_others_headers():
    assert text_of([page(BODIES[1], BODIES[0])] * 3).count(BODIES[0]) == 3


def test_a_sentence_goes_on_over_the_page_and_loses_its_gaps():
    assert text_of([page(f"{CHINESE[:5]} {CHINESE[5:30]}", footer="1"), page(CHINESE[30:], footer="2")]) == CHINESE


def grid(texts):
    return [
        Box(120 * x, 12 * y, 120 * x + 100, 12 * y + 10, text, 10)
        for y, row in enumerate(texts)
        for x, text in enumerate(row)
    ]


def in_order(boxes):
    return [line.text for line in lines_in_order(boxes)]


def test_prose_is_read_down_its_columns_and_a_table_across():
    left, right = (textwrap.wrap(text, 30)[:4] for text in (ENGLISH, ENGLISH[10:]))
    title = Box(40, -30, 170, -15, "Title", 15)
    assert in_order([*grid(zip(left, right, strict=True)), title]) == ["Title", *left, *right]
    assert in_order(grid([("名称", "数量"), ("苹果", "3"), ("梨", "5")])) == ["名称 | 数量", "苹果 | 3", "梨 | 5"]


def test_long_cells_are_not_columns():
    table = [(f"The valve number {n} sticks.", f"Clean it with brush {n}, twice.") for n in range(6)]
    assert in_order(grid(table)) == list(map(" | ".join, table))


def test_a_body_that_reaches_the_pages_edge_is_not_margin():
    """A browser prints close to the edge, and any line may come last on a page."""
    full = [page("\n".join([body] * 48)) for body in BODIES[:2]]
    short = [page(body, footer="Hazard: Flammable") for body in BODIES[2:]]
    assert text_of(short).count("Hazard: Flammable") == 0
    assert text_of(full + short).count("Hazard: Flammable") == 3


def test_a_cell_keeps_its_hyphen_unless_the_word_is_known_without():
    cells = [
        ("Tool", "Its functions"),
        ("apt", "Calls apt-"),
        ("", "get, and other func-"),
        ("", "tions"),
        ("ls", "Lists"),
    ]
    boxes = [box._replace(top=box.top + 300, bottom=box.bottom + 300) for box in grid(cells) if box.text]
    assert text_of([Page(boxes, 800)]) == "Tool | Its functions\napt | Calls apt-get, and other functions\nls | Lists"
