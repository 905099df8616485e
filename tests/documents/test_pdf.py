"""Each test draws a PDF with reportlab, so the text that went in is the oracle."""

import io
import itertools
import textwrap
import unicodedata
import zlib

import matplotlib
import pypdf
import pypdfium2
import pytest
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from pypdf.generic import DecodedStreamObject, NameObject, StreamObject
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Image as FlowingImage
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from xihe.documents.formats import Reading, read_document

pdfmetrics.registerFont(UnicodeCIDFont("STSong-Light"))
pdfmetrics.registerFont(TTFont("Vera", "Vera.ttf"))

OIL = "加注新油时要使用干净的漏斗，并且一边加注一边观察油窗，直到液面到达中线为止，加完以后拧紧螺塞，再空转三分钟。"
PUMP = (
    "The pump draws water from the lower tank and lifts it to the roof, where a float valve stops the flow once the "
    "upper tank is full to the marked line."
)
FROST = (
    "In winter the pipes must be drained every night, because ice can split the casing and ruin the seals within a "
    "few hours of the first hard frost."
)


def write(canvas, text, x=60, y=740, size=12, font=None, wrap=None):
    canvas.setFont(font or ("Helvetica" if text.isascii() else "STSong-Light"), size)
    for row, line in enumerate(textwrap.wrap(text, wrap) if wrap else text.split("\n")):
        canvas.drawString(x, y - 1.4 * size * row, line)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pdf"


@pytest.fixture
def canvas(path):
    return Canvas(str(path), A4)


@pytest.fixture
def read(path, canvas):
    def save_and_read():
        canvas.save()
        return read_document(path, "rapidocr")

    return save_and_read


def read_flowing(path, *parts):
    SimpleDocTemplate(str(path), pagesize=A4).build(list(parts))
    return read_document(path, "rapidocr").text


def read_with_unicode_map(path, canvas, font_name, mapping, code="{:02X}"):
    canvas.save()
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(path.read_bytes()))
    fonts = (font.get_object() for font in writer.pages[0]["/Resources"]["/Font"].values())
    font = next(font for font in fonts if font_name in font["/BaseFont"])
    pairs = "\n".join(f"<{code.format(ord(drawn))}> <{ord(named):04X}>" for drawn, named in mapping.items())
    font[NameObject("/ToUnicode")] = writer._add_object(stream := DecodedStreamObject())
    stream.set_data(f"{len(mapping)} beginbfchar\n{pairs}\nendbfchar".encode())
    writer.write(path)
    return read_document(path, "rapidocr")


def test_radicals_become_the_characters_that_they_look_like(path, canvas):
    text = "用户在长江西岸看见一辆车，风把门吹开，居民骑马回家，打开页面查看文件。"
    names = {
        **{"户": "KANGXI RADICAL DOOR", "一": "KANGXI RADICAL ONE", "文": "KANGXI RADICAL SCRIPT"},
        **{"西": "CJK RADICAL WEST TWO", "民": "CJK RADICAL CIVILIAN"},
        **{
            char: f"CJK RADICAL C-SIMPLIFIED {name}"
            for char, name in zip(
                "长见车风门马页", ["LONG", "SEE", "CART", "WIND", "GATE", "HORSE", "LEAF"], strict=True
            )
        },
    }
    write(canvas, text)
    mapping = {char: unicodedata.lookup(names[char]) if char in names else char for char in text}
    assert read_with_unicode_map(path, canvas, "STSong", mapping, "{:04X}") == Reading(text)


def test_a_font_that_names_other_letters_than_it_draws_is_read_by_ocr(path, canvas):
    write(canvas, "Rivers reach the sea in the end.", font="Vera", size=20)
    shifted = {chr(code): chr(97 + (code - 94) % 26) for code in range(97, 123)}
    reading = read_with_unicode_map(path, canvas, "Vera", shifted | {char: char for char in "R ."})
    assert reading.text == "Rivers reach the sea in the end."
    assert reading.notes == ("1 of 1 page(s) read by OCR (garbled text on page 1)",)


def test_words_private_codes_for_the_symbol_font(path, canvas):
    write(canvas, "Keep it")
    write(canvas, "≤", 102, font="Symbol")
    write(canvas, "40 degrees.", 112)
    assert read_with_unicode_map(path, canvas, "Symbol", {"\xa3": "\uf0a3"}).text == "Keep it ≤ 40 degrees."


def test_fake_bold_comes_once_and_doubled_letters_twice(canvas, read):
    for at, char in enumerate("保养须知谢谢"):
        for shift in (0, 0.3):
            write(canvas, char, 60 + 16 * at + shift, 780, 16)
    for shift in (0, 0.3):  # a whole block, so that the copies are far apart in the file
        for row in range(8):
            write(canvas, f"Fill all {row}00 ml.", 60 + shift, 740 - 20 * row + shift)
    assert read().text.split("\n") == ["保养须知谢谢", *(f"Fill all {row}00 ml." for row in range(8))]


def test_text_drawn_a_character_at_a_time(canvas, read):
    for at, char in enumerate(OIL):
        write(canvas, char, 60 + 12.5 * (at % 30), 740 - 18 * (at // 30))
    assert read() == Reading(OIL)


@pytest.mark.parametrize(
    ("angle", "grey", "alpha", "size"),
    [(30, 0, 1, 14), (45, 0.8, 1, 50), (0, 0.8, 1, 14), (0, 0, 0.2, 14), (0, 0, 1, 50)],
)
def test_a_watermark_is_left_out_and_named(canvas, read, angle, grey, alpha, size):
    write(canvas, OIL[:34])
    for x, y in itertools.product((70, 330) if size < 20 else (70,), (735, 500, 300)):
        canvas.saveState()
        canvas.translate(x, y)
        canvas.rotate(angle)
        canvas.setFillGray(grey, alpha)
        write(canvas, "内部资料请勿外传", 0, 0, size)
        canvas.restoreState()
    write(canvas, OIL[34:], y=722)
    assert read() == Reading(OIL, notes=("left out as a watermark: 内部资料请勿外传",))


def test_pale_and_turned_text_that_is_no_watermark_stays(canvas, read):
    canvas.rect(50, 730, 300, 30, fill=True)
    canvas.setFillGray(1)
    write(canvas, "White on black")
    canvas.setFillGray(0)
    write(canvas, PUMP, y=700, wrap=60)
    canvas.rotate(90)
    write(canvas, "Flow in litres", 400, -40)
    assert read() == Reading(f"White on black\n{PUMP}\nFlow in litres")


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("texts", [[PUMP, FROST], [PUMP, FROST, PUMP.replace("pump", "wheel")], [OIL, OIL[7:]]])
@pytest.mark.parametrize("stagger", [0, 7])
def test_columns_are_read_one_after_the_other(canvas, read, texts, by_row, stagger):
    write(canvas, "A title that runs across every one of the columns below it", y=770, size=18)
    lines = [
        (row, column, line)
        for column, text in enumerate(texts)
        for row, line in enumerate(textwrap.wrap(text, 30 if text.isascii() else 13))
    ]
    for row, column, line in sorted(lines) if by_row else lines:
        write(canvas, line, 60 + 165 * column, 740 - 14 * row - stagger * (column % 2), 10)
    assert read().text.split("\n") == ["A title that runs across every one of the columns below it", *texts]


def test_only_the_margins_hold_headers_and_footers(canvas, read):
    sheets = [f"Product: {name}\nKeep {name} cool.\nHazard: Flammable" for name in ("Acetone", "Ethanol", "Toluene")]
    for number, sheet in enumerate(sheets, 1):
        write(canvas, "Safety data", y=810, size=9)
        write(canvas, sheet)
        write(canvas, f"Sheet {number} of 3", 280, 30, 9)
        canvas.showPage()
    assert read() == Reading("\n".join(sheets))


def test_a_footnote_comes_after_the_paragraph_that_it_interrupts(canvas, read):
    lines = textwrap.wrap(f"{PUMP[:-1]}, and {FROST[0].lower()}{FROST[1:]}", 80)
    write(canvas, "\n".join(lines[:2]), y=200)
    write(canvas, "1 Or to the attic.", y=120, size=9)
    canvas.showPage()
    write(canvas, "\n".join(lines[2:]))
    assert read().text == " ".join(lines) + "\n1 Or to the attic."


FAULTS = [
    ["Fault", "Cause", "Hours"],
    ["No flow", "The suction pipe has drawn air, or the foot valve is blocked by leaves", "2"],
    ["Leak", "", "1"],
    ["Loud noise when the pump starts", "Worn bearing", "12"],
    ["Smoke", "The motor has run dry for more than a minute", "40"],
]


@pytest.mark.parametrize("rules", ["GRID", "INNERGRID", "LINEBELOW", "LINEAFTER", "BOX", None])
@pytest.mark.parametrize("align", ["TOP", "MIDDLE", "BOTTOM"])
def test_a_row_with_wrapped_and_empty_cells_is_one_line(path, rules, align):
    style = [("VALIGN", (0, 0), (-1, -1), align), *([(rules, (0, 0), (-1, -1), 0.5, "black")] if rules else [])]
    table = Table([list(map(Paragraph, row)) for row in FAULTS], [110, 150, 60], style=style, spaceBefore=12)
    text = read_flowing(path, Paragraph(PUMP), table, Paragraph(FROST, ParagraphStyle("after", spaceBefore=12)))
    assert text.split("\n") == [PUMP, *map(" | ".join, FAULTS), FROST]


def test_a_merged_cell_counts_in_each_row_and_column(path):
    rows = [["Plan", "Price", ""], ["", "Month", "Year"], ["Pro", "20", "200"], ["", "30", "300"]]
    spans = [("SPAN", (0, 0), (0, 1)), ("SPAN", (1, 0), (2, 0)), ("SPAN", (0, 2), (0, 3))]
    text = read_flowing(path, Table(rows, style=[("GRID", (0, 0), (-1, -1), 0.5, "black"), *spans]))
    assert text == "Plan | Price | Price\nPlan | Month | Year\nPro | 20 | 200\nPro | 30 | 300"


def test_rows_with_no_rule_between_them_stay_apart(path):
    rows = [["Name", "Count"], ["Apples", "3"], ["Pears", "5"], ["Plums", "8"]]
    style = [
        (rule, (0, 0), end, 0.5, "black")
        for rule, end in (("BOX", (-1, -1)), ("LINEAFTER", (0, -1)), ("LINEBELOW", (-1, 0)))
    ]
    assert read_flowing(path, Table(rows, style=style)).split("\n") == list(map(" | ".join, rows))


def test_a_heading_row_that_opens_each_page_stays(path):
    rows = [["Part", "Price"], *([f"Bolt {n}", str(3 * n)] for n in range(120))]
    lines = read_flowing(path, Table(rows, repeatRows=1)).split("\n")
    assert lines.count("Part | Price") == len(pypdf.PdfReader(path).pages) > 2
    assert [line for line in lines if line != "Part | Price"] == list(map(" | ".join, rows[1:]))


def test_code_keeps_its_lines_and_indentation(canvas, read):
    code = (
        "def total(first_value, second_value, third_value):\n    if first_value > 0:       # a comment\n"
        "        return first_value    # another\n\n    return second_value + third_value"
    )
    write(canvas, PUMP, wrap=60)
    write(canvas, code, y=670, size=10, font="Courier")
    assert read().text == f"{PUMP}\n{code}"


def test_typewritten_prose_is_not_code(canvas, read):
    write(canvas, PUMP, font="Courier", wrap=60)
    assert read().text == PUMP


def test_justified_prose_is_not_a_table(path):
    text = " ".join([PUMP, FROST] * 4)
    assert (
        read_flowing(path, Paragraph(text, ParagraphStyle("narrow", alignment=4, rightIndent=290))).split()
        == text.split()
    )


def test_exponents_subscripts_and_struck_text_keep_their_meaning(path):
    text = "Add 10<super>-3</super> mol of H<sub>2</sub>O, take log<sub>2</sub> of it, and pay <strike>100</strike> 80."
    assert read_flowing(path, Paragraph(text)) == "Add 10^-3 mol of H2O, take log_2 of it, and pay ~~100~~ 80."


def test_a_stacked_fraction(canvas, read):
    write(canvas, "Add 1")
    write(canvas, "3", 92, 745, 8)
    write(canvas, "4", 92, 735, 8)
    canvas.line(91.5, 743, 97, 743)
    write(canvas, "cups.", 100)
    assert read().text == "Add 1 3/4 cups."


def equations(count):
    return (f"left out {count} formula(s) that a line of text cannot hold, each marked [equation]",)


@pytest.mark.parametrize("fonts", ["cm", "dejavuserif", "stix"])
@pytest.mark.parametrize(
    "formula",
    [r"y=\sqrt{x+1}+2", r"S=\sum_{i=1}^{n} i^2", r"I=\int_0^1 x\,dx", r"c=\binom{n}{k}", r"z=\frac{1}{1+\frac{1}{x}}"],
)
def test_a_formula_that_no_line_can_hold_is_marked_and_counted(path, formula, fonts):
    """matplotlib sets formulas by TeX's rules."""
    with matplotlib.rc_context({"pdf.fonttype": 42, "mathtext.fontset": fonts}):
        figure = Figure((8, 4))
        figure.text(0.1, 0.7, f"It follows that ${formula}$ for every value.")
        figure.text(0.4, 0.5, f"${formula}$")
        figure.savefig(path)
    text = "It follows that [equation] for every value.\n[equation]"
    assert read_document(path, "rapidocr") == Reading(text, notes=equations(2))


def test_cases_are_marked_with_their_words_and_are_no_running_header(canvas, read):
    for body in (PUMP, FROST):
        write(canvas, "f =", 200, 790)
        canvas.saveState()
        canvas.scale(1, 3)
        write(canvas, "{", 220, 784 / 3, font="Symbol")
        canvas.restoreState()
        write(canvas, "1 when the tank is full\n0 otherwise", 228, 799)
        write(canvas, body, wrap=60)
        canvas.showPage()
    assert read() == Reading(f"[equation]\n{PUMP}\n[equation]\n{FROST}", notes=equations(2))


def test_a_web_pages_formula_is_drawn_out_of_order(canvas, read):
    font = TTFont("KaTeX", "VeraIt.ttf")
    font.face.name = b"KaTeX_Main"
    pdfmetrics.registerFont(font)
    for text, x, y, size in [("E = mc", 60, 740, 12), ("+ 1", 112, 740, 12), ("2", 103, 745, 8)]:
        write(canvas, text, x, y, size, "KaTeX")
    for text, x, y in [("A =", 60, 680), ("1", 92, 687), ("3", 92, 673), ("2", 110, 687), ("4", 110, 673)]:
        write(canvas, text, x, y, font="KaTeX")
    assert read() == Reading("E = mc^2 + 1\n[equation]", notes=equations(1))


def test_a_tick_an_underlined_total_and_an_exponents_exponent_are_no_such_formulas(canvas, read):
    write(canvas, "Right:")
    write(canvas, "√", 96, font="Symbol")
    for y, name, amount in ((700, "Rent", "120"), (686, "Total", "450")):
        write(canvas, name, y=y)
        write(canvas, amount, 200, y)
    canvas.line(200, 697, 220, 697)
    for text, x, y, size in [("Take e", 60, 640, 12), ("-t", 96, 645, 8), ("2", 101, 648, 6)]:
        write(canvas, text, x, y, size)
    assert read() == Reading("Right: √\nRent | 120\nTotal | 450\nTake e^(-t^2)")


def test_accents_and_underscores_that_are_drawn_apart_as_by_tex(canvas, read):
    write(canvas, "¨", 62, 743, font="Helvetica")
    write(canvas, "Uber max")
    canvas.setLineWidth(0.4)
    canvas.line(113, 740, 116, 740)
    write(canvas, "size", 116.5)
    assert read().text == "Über max_size"


def test_a_character_drawn_into_a_gap_afterwards(canvas, read):
    write(canvas, "甲")
    write(canvas, "丙丁戊", 84)
    write(canvas, "乙", 72)
    assert read().text == "甲乙丙丁戊"


def test_hebrew_comes_in_the_order_in_which_it_is_read(canvas, read):
    pdfmetrics.registerFont(TTFont("DejaVu", f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"))
    before, after = "אסור להפעיל במשך ", " שניות או יותר."
    write(canvas, f"{after[::-1]}30{before[::-1]}", font="DejaVu")
    assert read().text == f"{before}30{after}"


def test_a_filled_in_form(canvas, read):
    write(canvas, "Name:")
    canvas.acroForm.textfield(name="name", value="Ada Byron", x=100, y=734, height=18)
    for y, name in ((700, "Nuts"), (680, "Milk")):
        write(canvas, name, 80, y)
        canvas.acroForm.checkbox(name=name, checked=name == "Nuts", x=60, y=y - 2, size=12)
    assert read().text == "Name: Ada Byron\n☒ Nuts\n☐ Milk"


def picture(canvas, x, y, width=10, height=10):
    canvas.drawImage(ImageReader(Image.new("RGB", (8, 8), "grey")), x, y - 1, width, height)


def tick(canvas, x, y, width=10, height=10):
    """A row of them, if it is wide, as a formula in outlines is a row of shapes."""
    for left in range(x, x + width, 10):
        canvas.lines([(left, y + 4, left + 3, y), (left + 3, y, left + 9, y + height - 1)])


def pictures(count):
    return (f"left out {count} picture(s) among the words, each marked [picture]",)


@pytest.mark.parametrize("draw", [picture, tick])
def test_a_picture_inside_a_sentence_is_marked_and_counted(canvas, read, draw):
    write(canvas, "The area is")
    draw(canvas, 124, 740, 30)
    write(canvas, "for a circle, and the volume of a ball is", 158)
    draw(canvas, 60, 724, 30)
    write(canvas, "instead.", 94, 724)
    text = "The area is [picture] for a circle, and the volume of a ball is [picture] instead."
    assert read() == Reading(text, notes=pictures(2))


@pytest.mark.parametrize("draw", [picture, tick])
@pytest.mark.parametrize("ruled", [True, False])
def test_a_tick_in_a_cell_is_marked(canvas, read, draw, ruled):
    for x, y, text in [(60, 700, "Plan"), (160, 700, "Mail"), (260, 700, "Phone"), (60, 680, "Free"), (60, 660, "Pro")]:
        write(canvas, text, x, y)
    for x, y in [(162, 680), (162, 660), (262, 660)]:
        draw(canvas, x, y)
    if ruled:
        canvas.grid([55, 155, 255, 355], [715, 695, 675, 655])
    text = "Plan | Mail | Phone\nFree | [picture]\nPro | [picture] | [picture]"
    assert read() == Reading(text, notes=pictures(3))


@pytest.mark.parametrize("align", ["TOP", "MIDDLE", "BOTTOM"])
def test_a_tick_beside_a_wrapped_cell(path, align):
    Image.new("RGB", (8, 8)).save(png := path.with_suffix(".png"))
    names = ["Free", "A plan whose name is long enough to wrap", "Pro"]
    rows = [["Plan", "Mail"], *([Paragraph(name), FlowingImage(png, 9, 9)] for name in names)]
    style = [("GRID", (0, 0), (-1, -1), 0.5, "black"), ("VALIGN", (0, 0), (-1, -1), align)]
    text = read_flowing(path, Table(rows, [130, 60], style=style))
    assert text.split("\n") == ["Plan | Mail", *(f"{name} | [picture]" for name in names)]


def test_a_drawn_box_shows_whether_it_is_ticked(canvas, read):
    for y, name in ((700, "Nuts"), (680, "Milk")):
        canvas.rect(60, y - 2, 12, 12)
        write(canvas, name, 78, y)
    tick(canvas, 61, 700)
    assert read() == Reading("[picture] Nuts\nMilk", notes=pictures(1))


def test_figures_logos_bullets_rules_and_backgrounds_are_not_marked(canvas, read):
    picture(canvas, 0, 0, *A4)
    picture(canvas, 60, 785, 30, 24)
    write(canvas, "Pumps", 95, 790)
    picture(canvas, 480, 785, 40, 20)
    canvas.roundRect(58, 736, 52, 15, 3)
    write(canvas, PUMP, wrap=60)
    picture(canvas, 60, 580, 200, 100)
    picture(canvas, 60, 560, 400, 1)
    for y in (540, 524):
        canvas.circle(64, y + 4, 3, fill=True)
        write(canvas, "Drain it.", 72, y)
    picture(canvas, 60, 466, 24, 24)
    write(canvas, FROST, 90, 490, wrap=60)
    assert read() == Reading(f"Pumps\n{PUMP}\nDrain it.\nDrain it.\n{FROST}")


def test_the_points_of_a_chart_are_not_marked(path):
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure = Figure((8, 8))
        for axes, style in zip(figure.subplots(2), ("o", "o-"), strict=True):
            axes.plot([n * n % 17 for n in range(25)], style, label="flow")
            axes.legend()
        figure.savefig(path)
    text, _, notes = read_document(path, "rapidocr")
    assert "flow" in text and "[picture]" not in text and not notes


def test_text_beyond_the_edge_is_counted(canvas, read):
    write(canvas, "Seen")
    write(canvas, "Unseen", 700)
    assert read() == Reading("Seen", notes=("left out 6 character(s) beyond the page's edge",))


def test_exponents_in_a_scan(path):
    texts = ["One kilobyte is 2<super>10</super> bytes, not 210.", "It's 108 mm on the 21<super>st</super> day."]
    style = ParagraphStyle("scan", fontSize=11, leading=18)
    read_flowing(path, *(Paragraph(text, style) for text in texts))
    pypdfium2.PdfDocument(path)[0].render(2.4, crop=(0, 680, 250, 0)).to_pil().save(path.with_suffix(".png"))
    text, _, notes = read_document(path.with_suffix(".png"), "rapidocr")
    assert text.replace("2¹⁰", "2^10").split() == [
        "One",
        "kilobyte",
        "is",
        "2^10",
        "bytes,",
        "not",
        "210.",
        "It's",
        "108",
        "mm",
        "on",
        "the",
        "21st",
        "day.",
    ]
    assert notes == ("1 of 1 page(s) read by OCR",)


def test_centred_lines_are_not_indented(canvas, read):
    lines = ["0" * count for count in (14, 10, 6, 2)]
    for row, line in enumerate(lines):
        canvas.drawCentredString(300, 700 - 16 * row, line)
    assert read().text.split("\n") == lines


LISTINGS = [
    "def total(values):\n    for value in values:\n        if value > 0:\n            yield value\n    print(values)",
    "int total(int n) {\n    while (n--)\n        sum += n;\n    return sum;\n}",
    "server:\n  ports:\n    - name: web\n      port: 80\n  debug: false",
    "SELECT name\n    FROM parts\n        WHERE price > 3\n    ORDER BY name",
    "Animals\n    Birds\n        Owl\n        Wren\n    Fish\nPlants",
]


@pytest.mark.parametrize("code", LISTINGS)
def test_code_in_a_proportional_font_keeps_its_indentation(canvas, read, code):
    write(canvas, PUMP, wrap=60)
    write(canvas, code, y=670)
    write(canvas, FROST, y=560, wrap=60)
    assert read().text == f"{PUMP}\n{code}\n{FROST}"


def test_code_in_a_scan_keeps_its_indentation(path, canvas):
    write(canvas, LISTINGS[0], font="Vera")
    canvas.save()
    picture = pypdfium2.PdfDocument(path)[0].render(2, crop=(0, 600, 200, 0)).to_pil().convert("RGB")
    picture.save(path.with_suffix(".png"))
    assert read_document(path.with_suffix(".png"), "rapidocr").text == LISTINGS[0]


def test_code_that_goes_on_in_the_next_column(canvas, read):
    lines = ["for row in rows:", *(f"    add(row, {n})" for n in range(19))]
    for x, prose, part in ((40, PUMP, lines[:10]), (320, FROST, lines[10:])):
        blocks = [("\n".join(textwrap.wrap(prose, 40)), None), ("\n".join(part), "Courier")]
        for y, (text, font) in zip((740, 670 if x == 40 else 580), blocks[:: 1 if x == 40 else -1], strict=True):
            write(canvas, text, x, y, 10, font)
    assert read().text.split("\n") == [PUMP, *lines, FROST]


@pytest.mark.parametrize("rules", [[], [("GRID", (0, 0), (-1, -1), 0.5, "black")]])
def test_a_cell_that_runs_over_the_next(path, rules):
    rows = [["Package", "Size"], ["vim", "300"], ["libreoffice-writer-extras", "12345 kB"], ["ed", "2"]]
    assert read_flowing(path, Table(rows, [70, 70], style=rules)).split("\n") == list(map(" | ".join, rows))


def test_cells_printed_over_each_other_a_letter_at_a_time(canvas, read):
    rows = [["Package", "Size"], ["vim", "300"], ["libreofficewriter", "12345"], ["ed", "2"]]
    for y, row in zip(range(740, 0, -20), rows, strict=False):
        for x, cell in zip((60, 125), row, strict=True):
            for at, char in enumerate(cell):
                write(canvas, char, x + pdfmetrics.stringWidth(cell[:at], "Helvetica", 12), y)
    assert read().text.split("\n") == list(map(" | ".join, rows))


@pytest.mark.parametrize(("align", "second"), [("TOP", ""), ("MIDDLE", "Aspirin ")])
def test_merged_cells_and_sub_rows_without_rules(path, align, second):
    """A cell at the top of its rows is drawn exactly as one with an empty cell under it."""
    parts = Table([["Adult", "500"], ["Child", "100"]], [60, 60], style=[("LEFTPADDING", (0, 0), (-1, -1), 0)])
    rows = [["Drug", "Dose", ""], ["Name", "Patient", "Amount"], ["Aspirin", parts, ""], ["Zinc", "Anyone", "10"]]
    style = [("SPAN", (1, 0), (2, 0)), ("SPAN", (1, 2), (2, 2)), ("ALIGN", (1, 0), (2, 0), "CENTER")]
    text = read_flowing(path, Table(rows, [70, 60, 60], style=[*style, ("VALIGN", (0, 0), (-1, -1), align)]))
    assert text.split("\n") == [
        "Drug | Dose | Dose",
        "Name | Patient | Amount",
        "Aspirin | Adult | 500",
        f"{second}| Child | 100",
        "Zinc | Anyone | 10",
    ]


def test_vertical_chinese(canvas, read):
    for at, char in enumerate(OIL):
        write(canvas, char, 500 - 20 * (at // 20), 740 - 12 * (at % 20))
    assert read().text == OIL


@pytest.mark.parametrize(("drawn", "shown"), [(0, 90), (90, 90), (90, 0), (180, 0), (270, 270)])
def test_a_turned_page(path, canvas, drawn, shown):
    canvas.translate(300, 400)
    canvas.rotate(drawn)
    write(canvas, PUMP, -200, 100, font="Vera", wrap=50)
    canvas.save()
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(path.read_bytes()))
    writer.pages[0].rotate(shown)
    writer.write(path)
    assert read_document(path, "rapidocr") == Reading(PUMP)


def test_a_skewed_scan_of_two_columns(path, canvas):
    write(canvas, PUMP, font="Vera", wrap=32)
    write(canvas, FROST, 320, font="Vera", wrap=32)
    canvas.save()
    picture = pypdfium2.PdfDocument(path)[0].render(2, crop=(0, 560, 0, 0)).to_pil().convert("RGB")
    picture.rotate(3, Image.Resampling.BICUBIC, fillcolor="white").save(path.with_suffix(".png"))
    assert read_document(path.with_suffix(".png"), "rapidocr").text == f"{PUMP}\n{FROST}"


def test_a_scan_under_a_long_stamp_of_real_text(path, canvas, read):
    picture = Image.new("RGB", (600, 840), "white")
    ImageDraw.Draw(picture).text((40, 300), "Rivers reach the sea.", "black", ImageFont.load_default(30))
    picture.save(path.with_suffix(".png"))
    canvas.drawImage(path.with_suffix(".png"), 0, 0, *A4)
    canvas.setFillGray(0.5, 0.2)
    canvas.rotate(30)
    for row in range(12):
        write(canvas, "For internal use only", 380, 180 - 30 * row)
    assert read().text == "Rivers reach the sea."


def test_a_stream_that_unpacks_past_the_limit_is_refused(path):
    writer = pypdf.PdfWriter()
    stream = StreamObject()
    stream[NameObject("/Filter")] = NameObject("/FlateDecode")
    stream._data = zlib.compress(b" " * 80_000_000, 1)
    writer.add_blank_page(*A4)[NameObject("/Contents")] = writer._add_object(stream)
    writer.write(path)
    assert read_document(path, "rapidocr").problem.startswith("too large when unpacked")


def test_a_chinese_pdf_locked_only_against_editing(path, canvas):
    for number, body in enumerate([OIL[:30], OIL[30:]], 1):
        write(canvas, "手册", y=810)
        write(canvas, body)
        write(canvas, str(number), 300, 30)
        canvas.showPage()
    canvas.showPage()
    canvas.save()
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(path.read_bytes()))
    writer.encrypt("", "owner", algorithm="AES-128")
    writer.write(path)
    assert read_document(path, "rapidocr") == Reading(OIL)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("multicolumn.pdf", ["Austria | 8.9 | 83,879 | Vienna | German", "January 3, 2024"]),
        (
            "zh_maint_guide.pdf",
            [
                "libfoo-dev | 任何 | 相同 | 共享库头文件之类，可共同安装",
                "20  it under the terms of the GNU General Public License as published by",
                "        install -m644 icons/* $(ICONS)",
            ],
        ),
    ],
)
def test_rows_and_code_in_real_documents(real_data, name, lines):
    text, _, notes = read_document(real_data / "documents" / name, "rapidocr")
    assert [text.split("\n").count(line) for line in lines] == [1] * len(lines) and not notes
