"""HTML and EPUB. Each right value is what a browser shows, written out by hand."""

import zipfile

import pytest

from xihe.documents.formats import Reading, read_document


def read(tmp_path, page):
    (tmp_path / "a.html").write_bytes(page.encode() if isinstance(page, str) else page)
    return read_document(tmp_path / "a.html", "rapidocr")


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("10<sup>-3</sup> g, 2<sup>10</sup>, 10<sup>−</sup><sup>2.5</sup>", "10^-3 g, 2^10, 10^−2.5"),
        ("x<sup>n+1</sup>, a<sup><i>n</i></sup>b, 2<sup>2<sup>n</sup></sup>", "x^(n+1), a^(n)b, 2^(2^n)"),
        ("H<sub>2</sub>O, Ca<sup>2+</sup>, 101<sub>2</sub>, log<sub>2</sub>8", "H2O, Ca^2+, 101_2, log_(2)8"),
        ("a<sub>n+1</sub>, SO<sub>4</sub><sup>2-</sup>", "a_(n+1), SO_4^2-"),
        ("1<sup>1</sup>/<sub>2</sub> cups, <sup>3</sup>&frasl;<sub>4</sub> l", "1 1/2 cups, 3/4 l"),
        ("the 21<sup>st</sup> Acme<sup>®</sup>", "the 21st Acme®"),
        ("100<sup><a href='#n'>2</a></sup>, 5<a href='#m'><sup>[3]</sup></a>", "100[2], 5[3]"),
        ("10<span style='vertical-align: super'>3</span>", "10^3"),
        ("5 <font face=Symbol>m</font>m <span style='font-family:Wingdings'>ü</span>", "5 μm ✓"),
        ("<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math>", r"$\frac{1}{x^{2}}$"),
        (
            "<math><semantics><mi>x</mi><annotation encoding='application/x-tex'>x_1</annotation></semantics></math>"
            "<span class=katex-html>x1</span> <script type='math/tex'>a<b</script>",
            "$x_1$ $a<b$",
        ),
        ("If <img class=math alt='n>2'>, press <img alt=Stop>.", "If $n>2$, press Stop ."),
    ],
)
def test_raised_lowered_and_drawn_characters_keep_their_meaning(tmp_path, page, text):
    assert read(tmp_path, page) == Reading(text)


@pytest.mark.parametrize(
    "price",
    [
        "<del>100</del><ins>80</ins>",
        "<s>100</s> 80",
        "<strike><b>1</b>00</strike>80",
        "<span style='TEXT-DECORATION: underline line-through'>100</span>80",
        "<style>/* a */ .c1, .c2 { text-decoration: line-through }</style><span class='c0 c2'>100</span>80",
        "<style>.sale b {text-decoration-line:line-through}</style><span class=sale><b>100</b></span><b>80</b>",
        "<style>a:hover, .other b {text-decoration:line-through}</style><i class=line-through>100</i><a><b>80</b></a>",
        "<link rel=stylesheet href='a%20files/site.css?v=2'><span class=was>100</span>80",
    ],
)
def test_struck_out_text_is_left_out_and_counted(tmp_path, price):
    (tmp_path / "a files").mkdir()
    (tmp_path / "a files/site.css").write_text("@charset 'utf-8'; .was{color:red;text-decoration:line-through}")
    expected = Reading("Price: 80 dollars.", notes=("left out 1 struck-out passage(s)",))
    assert read(tmp_path, f"<div>Price: {price} dollars.</div>") == expected


@pytest.mark.parametrize(
    "item",
    [
        "<h2><button type=button>Can children take it?</button></h2><div class=collapse>From six.</div>",
        "<button aria-controls=a>Can children take it?</button><div id=a hidden>From six.</div>",
        "<button>Can children take it?</button><div style='display: none'><p>From six.</div>",
        "<details><summary>Can children take it?</summary>From six.</details>",
    ],
)
def test_questions_in_buttons_keep_their_folded_answers(tmp_path, item):
    page = f"{item}<p hidden>Thank you.</p><button type=submit>Send</button>"
    assert read(tmp_path, page).text == "Can children take it?\nFrom six."


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ("<tr><td rowspan=2>Pro<td>A<td>10<tr><td>B<td>20", ["Pro | A | 10", "Pro | B | 20"]),
        ("<tr><td>a<td>b<td rowspan=0>c<tr><td>d<td>e<tr><td>f", ["a | b | c", "d | e | c", "f |  | c"]),
        (
            "<tr><th rowspan=2>Plan<th colspan=2>Price<th rowspan=2>Users<tr><th>Month<th>Year"
            "<tr><td colspan=4>For schools<tr><td>Class<td colspan=2>free<td>30",
            ["Plan | Price | Price | Users", "Plan | Month | Year | Users", "For schools", "Class | free | free | 30"],
        ),
        ("<tr><td colspan=2 rowspan=2>a<td>b<tr><td>c<tr><td>d<td>e<td>f", ["a | a | b", "a | a | c", "d | e | f"]),
        ("<thead><tr><th rowspan=9>a<th>b</thead><tbody><tr><td>c<td>d", ["a | b", "c | d"]),
        ("<tr><td>a<td>b<td>c<tr><td hidden>7<td>d<td><s>e</s><td>f", ["a | b | c", "d |  | f"]),
        ("<tr><td><div>a<td><font>b<tr><td>c<td colspan=x>d", ["a | b", "c | d"]),
        ("<tr><td><img alt=Yes><td><i class='fa fa-times'></i><td><input type=checkbox checked>", ["Yes | ✗ | ☑"]),
        (f"<tr><td rowspan=2>{'x' * 301}<td>a<tr><td>b", [f"{'x' * 301} | a", "〃 | b"]),
    ],
)
def test_values_stay_under_their_headings(tmp_path, rows, lines):
    assert read(tmp_path, f"<table>{rows}</table>").text.split("\n") == lines


@pytest.mark.parametrize(
    ("page", "lines"),
    [
        ("<ol><li>Open<li><p>Repeat step 1</ol>", ["1. Open", "2. Repeat step 1"]),
        ("<ol start=4><li>a<li><s>b</s><li>c<li value=9>d</ol>", ["4. a", "6. c", "9. d"]),
        ("<ol type=A><li>a<ul><li>b</ul><li>c</ol>", ["A. a", "  - b", "B. c"]),
        ("<ol style='list-style-type: lower-roman' start=4><li>a</ol>", ["iv. a"]),
        ("<ol reversed><li>a<li>b</ol>", ["2. a", "1. b"]),
        (
            "<p>Run<pre><button>Copy</button>\nif x:<br>\ty<sup>2</sup>\n\n  z\n</pre>",
            ["Run", "if x:", "\ty^2", "", "  z"],
        ),
        ("<table><tr><td><pre>if x:\n  y</pre></table>", ["if x:", "  y"]),
        ("<table><tr><td>Use<td><pre>if x:\n  y</pre></table>", ["Use | if x:", "  y"]),
        ("<h2>Use<a href='#use'>#</a><a href=next.html><img alt=Next></a></h2>", ["Use"]),
        ("<div style='white-space: pre-wrap'>a\n  b</div>", ["a", "  b"]),
        ("Dose: <select><option>5<option selected>10</select> <q>mg</q>", ["Dose: 10 “mg”"]),
    ],
)
def test_lists_keep_their_numbers_and_code_its_lines(tmp_path, page, lines):
    assert read(tmp_path, page).text.split("\n") == lines


@pytest.mark.parametrize(
    ("head", "encoding", "text"),
    [
        ("<meta charset=windows-1251>", "cp1251", "Да"),
        ("<meta http-equiv=Content-Type content='text/html; charset=KOI8-R'>", "koi8-r", "Нет"),
        ("<?xml version='1.0' encoding='iso-8859-2'?>", "iso-8859-2", "Łódź"),
        ("<meta charset=Shift_JIS>", "cp932", "①はい"),
        ("<meta charset=big5>", "big5", "黃河"),
        ("<meta charset=gb2312>", "gb18030", "朱镕基·𠀀"),
        ("<meta charset=iso-8859-1>", "cp1252", "It’s €5"),
        ("<meta charset=gb2312>", "utf-8", "黄河"),
        ("<meta charset=gb2312>", "utf-16", "黄河"),
        ("<meta charset=utf-8>", "gbk", "黄河发源于青藏高原，流经九个省区之后注入渤海。"),
        ("<meta charset=nonsense>", "utf-8-sig", "黄河"),
    ],
)
def test_a_declared_charset_is_read_as_browsers_read_it(tmp_path, head, encoding, text):
    assert read(tmp_path, f"{head}<p>{text}</p>".encode(encoding)) == Reading(text)


def test_bytes_that_do_not_fit_the_declared_charset_are_refused(tmp_path):
    assert "UTF-8" in read(tmp_path, "<meta charset=gbk><p>黄河".encode("gbk") + b"\xff<p>end").problem


def book(tmp_path, more_parts=()):
    parts = {
        "META-INF/container.xml": "<container xmlns='urn:oasis:names:tc:opendocument:xmlns:container'><rootfiles>"
        "<rootfile full-path='OPS/book.opf'/></rootfiles></container>",
        "OPS/book.opf": "<package xmlns='http://www.idpf.org/2007/opf'><manifest><item id='a' href='text/a.xhtml'/>"
        "<item id='b' href='text/%E6%B0%B4%20b.xhtml'/><item id='c' href='gone.xhtml'/></manifest>"
        "<spine><itemref idref='b'/><itemref idref='a'/><itemref idref='c'/></spine></package>",
        "OPS/text/a.xhtml": "<html><head><title/><link rel='stylesheet' href='../s.css'/></head><body><p>10"
        "<span class='up'>-3</span><span epub:type='pagebreak'>12</span> g"
        "<a epub:type='noteref'>1</a></p></body></html>",
        "OPS/text/水 b.xhtml": "<html><body><nav>目录</nav><p>水泵每运行<a id='x'/>五百小时</p></body></html>",
        "OPS/s.css": "span.up { vertical-align: super }",
    }
    with zipfile.ZipFile(tmp_path / "a.epub", "w") as archive:
        for name, content in (parts | dict(more_parts)).items():
            archive.writestr(name, content)
    return read_document(tmp_path / "a.epub", "rapidocr")


def test_a_book_is_read_in_the_order_of_its_spine(tmp_path):
    assert book(tmp_path) == Reading(
        "水泵每运行五百小时\n\n10^-3 g[1]", notes=("OPS/gone.xhtml is missing from the book",)
    )


@pytest.mark.parametrize(("part", "problem"), [("OPS/text/a.xhtml", "it is encrypted (DRM)"), ("OPS/font.otf", None)])
def test_a_book_with_encrypted_pages_is_refused(tmp_path, part, problem):
    listing = f"<encryption><CipherReference xmlns='http://www.w3.org/2001/04/xmlenc#' URI='{part}'/></encryption>"
    assert book(tmp_path, {"META-INF/encryption.xml": listing}).problem == problem


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<div style='display:flex'><span>Qty</span><span>12</span><b>3<i>0</i></b></div>", "Qty 12 30"),
        ("<style>.r{display:grid}</style><a class=r>Qty<b>12</b></a><a class=r>30 m<sup>2</sup></a>", "Qty 12\n30 m^2"),
        ("<div class='flex gap-2'><span>1</span><span>2</span></div>", "1 2"),
        ("<pre style='display:flex'><b>f</b><b>(x)</b></pre>", "f(x)"),
        (
            "10<span style='position:relative;top:-4.0pt'>-3</span> x<i style='position:relative;top:2pt'>i</i>",
            "10^-3 x_i",
        ),
        ("2<span style='vertical-align:.4em'>n</span> 1<span style='position:relative;top:1px'>0</span>", "2^n 10"),
        (
            "<style>sup{position:relative;top:-.5em}</style>2<sup>8</sup> <b style='position:relative;top:4px'>a</b>",
            "2^8 a",
        ),
        ("<span style='position:relative;top:-3pt'>1<b>0</b></span>", "10"),
        ("<span class=overline>A<i style='text-decoration:overline'>B</i></span>C", r"\overline{A\overline{B}}C"),
        ("A <u>&nbsp; &nbsp;</u> b <u>c</u><u> </u><u>d</u>", "A ____ b c d"),
        ("2 + <span style='border-bottom:1px solid;display:inline-block;width:4em'></span> = 5", "2 + ____ = 5"),
        ("By <span style='border-bottom:1px solid;display:inline-block;width:4em'>Li</span>", "By Li"),
        ("<pre><ol><li>if x:<li>  y</ol><ul class=pre-numbering><li>1<li>2</ul></pre>", "if x:\n  y"),
        ("<div style='white-space:pre-wrap'><ol><li>a</ol></div>", "1. a"),
        ("<span class=katex-mathml> x 2 x^2 </span><span class=katex-html>x2</span>", "$x^2$"),
        ("<span class=MathJax><nobr>x2</nobr></span><script type=math/tex>x^2</script>", "$x^2$"),
        ("<div class=MathJax_Display><math><mi>x</mi></math></div><script type=math/tex>x</script>", "$x$"),
        (
            "<mjx-container><svg></svg><mjx-assistive-mml><math><mi>x</mi></math></mjx-assistive-mml></mjx-container>",
            "$x$",
        ),
        ("<span data-formula='a^2'><svg><g data-mml-node=math></g></svg></span>", "$a^2$"),
    ],
)
def test_what_styles_and_scripts_draw_keeps_its_meaning(tmp_path, page, text):
    assert read(tmp_path, page) == Reading(text)


@pytest.mark.parametrize(
    "drawn", ["<mjx-container><mjx-c></mjx-c></mjx-container>", "<svg><g data-mml-node=math></g></svg>"]
)
def test_a_formula_without_its_source_is_marked_and_counted(tmp_path, drawn):
    text, _, (note,) = read(tmp_path, f"If {drawn} holds")
    assert text == "If [equation] holds" and "1 formula(s)" in note


def test_a_picture_among_words_is_marked_and_a_figure_or_an_ornament_is_not(tmp_path):
    page = "<h1><img src=logo.png>Title</h1><p>Take <img src=a.png alt=''> of it.<img width=1></p><p><img src=b.png>"
    page += "<p>Figure 1<img height=300><table><tr><td><img alt=''>Mail<td><img src=tick.png></table>"
    assert read(tmp_path, page) == Reading(
        "Title\nTake [picture] of it.\nFigure 1\nMail | [picture]",
        notes=("left out 2 picture(s) among the words, each marked [picture]",),
    )
