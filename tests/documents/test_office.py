"""Word and PowerPoint. python-docx and python-pptx write the files, and the right values are written out by hand."""

import io

import docx
import pptx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import Pt
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from xihe.documents.formats import Reading, read_document

UP, DOWN = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'


def elements(xml):
    return list(
        parse_xml(f"<w:body {nsdecls('w', 'm', 'a')} xmlns:o='urn:schemas-microsoft-com:office:office'>{xml}</w:body>")
    )


def run(text, form=""):
    return f'<w:r><w:rPr>{form}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def symbol(font, code):
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def field(code="", data=""):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
    return f'{begin}<w:r><w:instrText>{code}</w:instrText></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'


def read(tmp_path, document, *runs):
    document.add_paragraph()._p.extend(elements("".join(runs)))
    document.save(tmp_path / "a.docx")
    return read_document(tmp_path / "a.docx", "rapidocr")


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        ([run("水温 "), symbol("Symbol", "F0A3"), run(" 40")], "水温 ≤ 40"),
        ([symbol("Symbol", code) for code in ("F0B3", "F0B1", "00B0", "F0B4", "F0B9", "F06D")], "≥±°×≠μ"),
        ([symbol("Wingdings", "F0FC"), symbol("Wingdings 2", "F052"), symbol("Arial", "2264")], "✓☑≤"),
        ([run("5 "), run("m\uf0a3", '<w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/>'), run("m")], "5 μ≤m"),
        ([run("10"), run("-3", UP), run(" 和 2"), run("10", UP)], "10^-3 和 2^10"),
        ([run("10"), run("-", UP), run("3", UP + "<w:b/>"), run(", x"), run("n", UP), run("+1", UP)], "10^-3, x^(n+1)"),
        ([run("10"), symbol("Symbol", "F02D").replace("<w:r>", f"<w:r><w:rPr>{UP}</w:rPr>"), run("6", UP)], "10^−6"),
        ([run("10"), run("-3", '<w:position w:val="8"/>')], "10^-3"),
        (
            [run("CO"), run("2", DOWN), run(" and 101"), run("2", DOWN), run(" on the 3"), run("rd", UP)],
            "CO2 and 101_2 on the 3rd",
        ),
        ([run("100"), f'<w:hyperlink w:anchor="n">{run("2", UP)}</w:hyperlink>'], "100[2]"),
        ([run("a "), run("b", '<w:strike w:val="0"/>')], "a b"),
        (
            [run("1"), field(r"eq \f(1,\r(2))"), field(r'SYMBOL 179 \f "Symbol"'), field("PAGE")],
            r"1$\frac{1}{\sqrt{2}}$≥",
        ),
        (
            [field(data="<w:checkBox><w:checked/></w:checkBox>"), run("是"), field(data="<w:checkBox/>"), run("否")],
            "☒是☐否",
        ),
        (
            ['<m:oMath><m:r><m:rPr><m:scr m:val="double-struck"/></m:rPr><m:t>x∈R</m:t></m:r></m:oMath>'],
            r"$\mathbb{x}∈\mathbb{R}$",
        ),
    ],
)
def test_symbols_and_exponents_keep_their_meaning(tmp_path, runs, text):
    assert read(tmp_path, docx.Document(), *runs) == Reading(text)


@pytest.mark.parametrize("form", ["<w:strike/>", '<w:dstrike w:val="true"/>', '<w:rStyle w:val="Older"/>'])
def test_struck_out_text_is_left_out_and_counted(tmp_path, form):
    document = docx.Document()
    old, older = (document.styles.add_style(name, WD_STYLE_TYPE.CHARACTER) for name in ("Old", "Older"))
    old.font.strike, older.base_style = True, old
    reading = read(tmp_path, document, run("Price: "), run("1", form), run("00", form), run(" 80"))
    assert reading == Reading("Price: 80", notes=("left out 1 struck-out passage(s)",))


def test_what_cannot_be_read_is_marked_and_named(tmp_path):
    equation = '<w:r><w:object><o:OLEObject ProgID="Equation.DSMT4"/></w:object></w:r>'
    text, _, (note,) = read(tmp_path, docx.Document(), run("If "), equation, symbol("MT Extra", "F06C"))
    assert text == "If [equation][symbol]" and "1 MathType" in note and "1 symbol" in note


def test_merged_cells_count_in_each_row_and_column(tmp_path):
    document = docx.Document()
    table = document.add_table(4, 4)
    table.cell(1, 0).merge(table.cell(3, 0))
    table.cell(2, 1).merge(table.cell(3, 2))
    rows = [["Plan", "Month", "Year", "Users"], ["Pro", "1", "10", "5"], ["Pro", "free", "free", "50"]]
    rows.append(["Pro", "free", "free", "500"])
    for row, texts in zip(table.rows, rows, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    assert [line.split(" | ") for line in read(tmp_path, document).text.split("\n")] == rows


def test_a_row_that_starts_late_keeps_its_columns(tmp_path):
    document = docx.Document()
    table = document.add_table(2, 2)
    for cell, text in zip(table._cells, "abcd", strict=True):
        cell.text = text
    (row := table.rows[1]._tr).replace(row[0], *elements('<w:trPr><w:gridBefore w:val="1"/></w:trPr>'))
    assert read(tmp_path, document).text == "a | b\n| d"


def test_a_footnote_keeps_its_place_and_goes_with_struck_out_text(tmp_path):
    document = docx.Document()
    notes = "".join(
        f'<w:footnote w:id="{n}"><w:p>{run(text)}</w:p></w:footnote>' for n, text in ((4, "Old"), (7, " Net"))
    )
    xml = f"<w:footnotes {nsdecls('w')}>{notes}</w:footnotes>".encode()
    document.part.relate_to(Part(PackURI("/word/footnotes.xml"), "text/xml", xml), RELATIONSHIP_TYPE.FOOTNOTES)
    marks = (
        f'<w:r><w:rPr>{form}</w:rPr><w:footnoteReference w:id="{n}"/></w:r>'
        for n, form in ((4, "<w:strike/>"), (7, UP))
    )
    assert read(tmp_path, document, run("100"), *marks).text == "100[1]\n[1] Net"


def test_lists_of_one_shape_count_on_unless_restarted(tmp_path):
    document = docx.Document()
    definitions = document.part.numbering_part.element
    shape = definitions.num_having_numId(document.styles["List Number"].element.pPr.numPr.numId.val).abstractNumId.val
    going_on, restarted = definitions.add_num(shape), definitions.add_num(shape)
    restarted.add_lvlOverride(0).add_startOverride(1)
    document.add_paragraph("a", "List Number")
    deleted = document.add_paragraph("", "List Number")._p.pPr
    deleted.extend(elements("<w:rPr><w:del/></w:rPr>"))
    for text, instance in (("b", going_on), ("c", restarted), ("d", restarted)):
        document.add_paragraph(text)._p.get_or_add_pPr().get_or_add_numPr().get_or_add_numId().val = instance.numId
    assert read(tmp_path, document).text == "1. a\n2. b\n1. c\n2. d"


def test_slides_are_read_in_the_order_shown(tmp_path):
    deck = pptx.Presentation()
    last, hidden, first = (deck.slides.add_slide(deck.slide_layouts[n]) for n in (5, 5, 1))
    deck.slides._sldIdLst.insert(0, deck.slides._sldIdLst[2])
    hidden.shapes.title.text = "Draft"
    hidden.element.set("show", "0")

    first.shapes.title.text = "保养"
    first.shapes._spTree.append(first.shapes.title.element)  # drawn last
    body = first.placeholders[1].text_frame
    for text, form in (("误差 10", {}), ("-3", {"baseline": "30000"}), ("0", {"strike": "sngStrike"}), ("\uf0a3", {})):
        (piece := body.paragraphs[0].add_run()).text = text
        piece.font._element.attrib.update(form)
    piece.font._element.extend(elements('<a:sym typeface="Symbol"/>'))
    for text in ("断电", "放油"):
        (step := body.add_paragraph()).text, step.level = text, 1
        step._pPr.extend(elements('<a:buAutoNum type="alphaLcParenR"/>'))
    first.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text_frame.text = "In a\vgroup"
    first.notes_slide.notes_text_frame.text = "Say this."

    table = last.shapes.add_table(2, 3, 0, 0, 9, 9).table
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(1, 1).merge(table.cell(1, 2))
    for place, text in {(0, 0): "Pro", (0, 1): "A", (0, 2): "10", (1, 1): "free"}.items():
        table.cell(*place).text = text
    (data := CategoryChartData()).categories = ["a"]
    data.add_series("b", [1])
    last.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, data)
    deck.save(tmp_path / "a.pptx")

    text, _, (note,) = read_document(tmp_path / "a.pptx", "rapidocr")
    assert text.split("\n") == [
        *["保养", "误差 10^-3≤", "  a) 断电", "  b) 放油", "In a", "group", "Say this.", ""],
        *["Pro | A | 10", "Pro | free | free"],
    ]
    assert note == "left out 1 struck-out passage(s), 1 chart(s), 1 hidden slide(s)"


def test_a_renamed_file_is_refused(tmp_path):
    pptx.Presentation().save(tmp_path / "a.docx")
    assert "it holds a presentation" in read_document(tmp_path / "a.docx", "rapidocr").problem


LINED = '<w:u w:val="single"/>'


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        ([run("首都是"), run(" ", LINED), run("   ", LINED + "<w:b/>"), run("。")], "首都是____。"),
        ([run("Name:"), f"<w:r><w:rPr>{LINED}</w:rPr><w:tab/></w:r>"], "Name:____"),
        (['<w:pPr><w:tabs><w:tab w:leader="underscore"/></w:tabs></w:pPr>', run("A"), "<w:r><w:tab/></w:r>"], "A____"),
        ([run("He "), run("  21  ", LINED), run(" it")], "He ____21____ it"),
        (
            [run("Stop.", LINED), run("  ", LINED), run("Go", LINED), run("  ", '<w:u w:val="none"/>'), run("on")],
            "Stop.  Go  on",
        ),
    ],
)
def test_underlined_spaces_are_blanks(tmp_path, runs, text):
    assert read(tmp_path, docx.Document(), *runs).text == text


@pytest.mark.parametrize(
    ("mark", "font", "label"), [("☒", "", "☒"), ("☐", "", "☐"), ("\uf0fc", "Wingdings", "✓"), ("\uf0b7", "Symbol", "-")]
)
def test_a_bullet_that_is_a_check_box_is_kept(tmp_path, mark, font, label):
    document = docx.Document()
    level = f'<w:numFmt w:val="bullet"/><w:lvlText w:val="{mark}"/><w:rPr><w:rFonts w:ascii="{font}"/></w:rPr>'
    shape = f'<w:abstractNum w:abstractNumId="90"><w:lvl w:ilvl="0">{level}</w:lvl></w:abstractNum>'
    (definitions := document.part.numbering_part.element).extend(elements(shape))
    place = f'<w:pPr><w:numPr><w:numId w:val="{definitions.add_num(90).numId}"/></w:numPr></w:pPr>'
    assert read(tmp_path, document, place, run("Paid")).text == f"{label} Paid"


def test_slides_keep_blanks_and_check_boxes(tmp_path):
    deck = pptx.Presentation()
    line = deck.slides.add_slide(deck.slide_layouts[1]).placeholders[1].text_frame.paragraphs[0]
    line._p.get_or_add_pPr().extend(elements('<a:buChar char="☐"/>'))
    line.add_run().text = "2 + 2 ="
    (blank := line.add_run()).text, blank.font.underline = "    ", True
    deck.save(tmp_path / "a.pptx")
    assert read_document(tmp_path / "a.pptx", "rapidocr").text == "☐ 2 + 2 =____"


def test_a_picture_among_words_is_marked_and_a_figure_or_a_logo_is_not(tmp_path):
    document = docx.Document()
    Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    for before, height, after in [("", 40, "Title"), ("Take ", 14, " of it."), ("", 14, ""), ("Figure 1", 200, "")]:
        paragraph = document.add_paragraph(before)
        paragraph.add_run().add_picture(png, height=Pt(height))
        paragraph.add_run(after)
    name, value = document.add_table(1, 2).rows[0].cells
    name.text = "Mail"
    value.paragraphs[0].add_run().add_picture(png, height=Pt(10))
    shape = "<shape xmlns='urn:schemas-microsoft-com:vml' style='height:15pt'><imagedata/></shape>"
    assert read(tmp_path, document, run("Add "), f"<w:r><w:pict>{shape}</w:pict></w:r>") == Reading(
        "Title\nTake [picture] of it.\nFigure 1\nMail | [picture]\nAdd [picture]",
        notes=("left out 3 picture(s) among the words, each marked [picture]",),
    )
