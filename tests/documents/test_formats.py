import io
import zipfile

import docx
import pypdf
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image, ImageDraw, ImageFont
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfgen.canvas import Canvas

from xihe.documents import formats, limits
from xihe.documents.formats import Reading, read_document

TEXT = "第一章 河流\n\n黄河发源于青藏高原，流经九个省区。\nIt is 5,464 km long."


def read(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return read_document(path, "rapidocr")


def pdf(*pages, font="Helvetica"):
    pdfmetrics.registerFont(UnicodeCIDFont("STSong-Light"))
    canvas = Canvas(file := io.BytesIO(), pagesize=(300, 200))
    for page in pages:
        canvas.setFont(font, 14)
        for row, line in enumerate(page.split("\n")):
            canvas.drawString(10, 170 - 20 * row, line)
        canvas.showPage()
    canvas.save()
    return pypdf.PdfWriter(clone_from=file)


def lettering(text):
    image = Image.new("RGBA", (420, 300))
    ImageDraw.Draw(image).text((20, 40), text, "black", ImageFont.load_default(36), spacing=20)
    return image


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    assert read(tmp_path / "a.TXT", f"\n{TEXT}  \n\n".replace("\n", newline).encode(encoding)) == Reading(TEXT)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("你好，世界。", "gbk"),
        ("build target：override_dh_auto_build", "gbk"),
        ("It’s a naïve plan, and we don’t like it.", "cp1252"),
        ("今天天气很好，我们一起去公园散步吧。", "gbk"),
        ("黃河發源於青藏高原，流經九個省區之後注入渤海。", "big5"),
        ("The café’s “menu” costs £5 – a naïve price.", "cp1252"),
        ("好🙂🙂🙂 ★☆→←①②③ ┌─┐ ∑∫√ ====>>> {{[[]]}} ~~~!!!", "utf-8"),
        ("Привет, мир. こんにちは。안녕하세요.", "utf-8"),
    ],
)
def test_short_and_unusual_text_is_decoded(tmp_path, text, encoding):
    assert read(tmp_path / "a.txt", text.encode(encoding)) == Reading(text)


def test_colour_codes_and_pasted_pictures_go(tmp_path):
    text = "\x1b[32mGreen\x1b[0m is the colour of the leaves in this picture: ![leaf](data:image/png;base64,iVBORw0K==)"
    assert read(tmp_path / "a.md", text.encode()).text == "Green is the colour of the leaves in this picture: ![leaf]()"


def test_html_gives_what_a_reader_sees(tmp_path):
    page = """<!doctype html><meta charset=gbk><title>站名</title><style>p {}</style><nav><a>首页</a></nav>
        <h1>河流</h1><!-- note --><p>黄河<b>发源</b>于
        青藏高原。<p>It is
        long &amp; 10<sup>3</sup> m wide.<br>Really.<p hidden>unseen<ul><li><p>一<li>二</ul><script>x()</script>
        <table><tr><th>名称<th>长度<tr><td><p>黄河</p><td>5464</table><pre>if x:\n    y()</pre><footer>版权</footer>
        </body></html><p>后记"""
    assert read(tmp_path / "a.html", page.encode("gbk")).text.split("\n") == [
        *["河流", "黄河发源于青藏高原。", "It is long & 10^3 m wide.", "Really.", "- 一", "- 二"],
        *["名称 | 长度", "黄河 | 5464", "if x:", "    y()", "后记"],
    ]


def test_unclosed_tags_lose_no_text(tmp_path):
    page = "".join(f"<font>line {n}<br>" for n in range(1500))
    assert read(tmp_path / "a.html", page.encode()).text == "\n".join(f"line {n}" for n in range(1500))


def test_word_text_comes_once_and_in_order(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "页眉"
    for item in ("备料", "下锅"):
        document.add_paragraph(item, "List Number")
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "合并"
    table.cell(1, 0).text, table.cell(1, 1).text = "盐", "3 克"
    paragraph = document.add_paragraph("再加")._p
    for xml in (
        "<w:del {}><w:r><w:delText>糖</w:delText></w:r></w:del>",
        "<w:ins {}><w:r><w:t>醋</w:t></w:r></w:ins>",
        "<m:oMath {}><m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f></m:oMath>",
    ):
        paragraph.append(parse_xml(xml.format(nsdecls("w", "m"))))
    document.save(tmp_path / "a.docx")
    assert read(tmp_path / "a.docx").text == "1. 备料\n2. 下锅\n合并\n盐 | 3 克\n再加醋$\\frac{1}{2}$"


def test_a_gbk_font_without_a_unicode_map(tmp_path):
    text = "黄河发源于青藏高原。"
    writer = pdf(text, font="STSong-Light")
    (page,) = writer.pages
    name, font = next(
        (k, f.get_object()) for k, f in page["/Resources"]["/Font"].items() if "/DescendantFonts" in f.get_object()
    )
    font[NameObject("/Encoding")] = NameObject("/GBK-EUC-H")
    stream = DecodedStreamObject()
    stream.set_data(f"BT {name} 14 Tf 10 170 Td <{text.encode('gbk').hex()}> Tj ET".encode())
    page[NameObject("/Contents")] = writer._add_object(stream)
    writer.write(tmp_path / "a.pdf")
    assert read(tmp_path / "a.pdf").text == text


@pytest.mark.parametrize("wrong", ["D800", "E123"])
def test_a_garbled_page_is_named_and_read_by_ocr(tmp_path, wrong):
    writer = pdf("The first page is sound.", "Rivers reach the sea.")
    resources = writer.pages[1]["/Resources"]
    font = DictionaryObject(resources["/Font"]["/F1"])
    font[NameObject("/ToUnicode")] = writer._add_object(unicode_map := DecodedStreamObject())
    unicode_map.set_data(f"1 beginbfchar\n<65> <{wrong}>\nendbfchar".encode())
    resources[NameObject("/Font")] = DictionaryObject({NameObject("/F1"): font})
    writer.write(tmp_path / "a.pdf")
    text, _, notes = read(tmp_path / "a.pdf")
    assert text == "The first page is sound.\nRivers reach the sea."
    assert notes == ("1 of 2 page(s) read by OCR (garbled text on page 2)",)


def test_a_scan_with_a_stamp_of_real_text(tmp_path):
    lettering("Rivers reach the sea.").save(tmp_path / "scan.png")
    canvas = Canvas(str(tmp_path / "a.pdf"), pagesize=(210, 150))
    canvas.drawImage(tmp_path / "scan.png", 0, 0, 210, 150, mask="auto")
    canvas.drawString(100, 10, "1")
    canvas.save()
    assert read(tmp_path / "a.pdf") == Reading("Rivers reach the sea.", notes=("1 of 1 page(s) read by OCR",))


def test_a_transparent_picture_on_its_side(tmp_path):
    lettering("Rivers reach the sea.\nRain fills them again.").rotate(90, expand=True).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png") == Reading(
        "Rivers reach the sea.\nRain fills them again.", notes=("1 of 1 page(s) read by OCR",)
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "empty"),
        ("a.txt", b" \r\n", "no text"),
        ("a.txt", bytes(range(256)) * 8, "UTF-8"),
        ("a.txt", TEXT.encode() + b"\xff" + TEXT.encode(), "UTF-8"),
        ("a.xlsx", b"PK", ".xlsx is not a supported type"),
        ("a.doc", b"old", "Save it as .docx"),
        ("a.docx", b"\xd0\xcf\x11\xe0....", "encrypted"),
        ("a.docx", b"PK cut off", "damaged"),
        ("a.ppt", b"old", "Save it as .pptx"),
        ("a.pptx", b"\xd0\xcf\x11\xe0....", "encrypted"),
        ("a.epub", b"PK cut off", "damaged"),
        ("a.pdf", b"%PDF-1.4 cut off", "damaged"),
        ("a.png", b"text", "not an image"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, name, content, cause):
    text, problem, _ = read(tmp_path / name, content)
    assert not text and cause in problem


def test_the_limits(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(formats.MAX_FILE_BYTES + 1)
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        archive.writestr("word/document.xml", "")
        archive.filelist[0].file_size = limits.MAX_UNPACKED_BYTES + 1
    Image.new("1", (9000, 9000)).save(tmp_path / "a.png")
    for name, unit in (("a.txt", "bytes,"), ("a.docx", "bytes unpacked"), ("a.png", "pixels")):
        problem = read(tmp_path / name).problem
        assert problem.startswith("too large") and unit in problem


@pytest.mark.parametrize(
    ("name", "once", "never"),
    [
        (
            "zh_maint_guide.pdf",
            ["以及任何附加的依赖软件包", "\n1.2 需要的开发工具\n", "它将拉取其他"],
            [" / 57", "DebianPolicy"],
        ),
        (
            "multicolumn.pdf",
            ["two columns filled with", "Nam feugiat lacus vel est.", "\nAustria | 8.9 | 83,879"],
            ["\n3"],
        ),
        (
            "zh_en_tables_lists.docx",
            ["\nLeaves | Ash, Elm, Maple | 50\n", "主申请人-基本情况", "多级列表\n- "],
            ["PAGEREF"],
        ),
        ("zh_exam_table.docx", ["康乾盛世是历史上哪个朝代？", "2) 关闭手机"], []),
        ("zh_tables_only.docx", ["{{labors}}种类 | 人数 | 单价"], []),
        ("zh_d2l_probability.md", ["深度学习模型，\n以便读者", "from mxnet import np, npx\nimport random\n"], []),
        ("zh_road_sign.jpg", ["愚园路", "Yuyuan Rd."], []),
    ],
)
def test_real_documents(real_data, name, once, never):
    text = read(real_data / "documents" / name).text
    assert [text.count(phrase) for phrase in once + never] == [1] * len(once) + [0] * len(never)


def test_a_real_encrypted_pdf(real_data):
    assert "encrypted" in read(real_data / "documents" / "encrypted.pdf").problem
