"""Equations. pandoc, where it is installed, writes the files and judges the LaTeX that is read from them."""

import re
import shutil
import subprocess

import pytest
from lxml import etree

from xihe.documents.equations import field_latex, flattened_latex, mathml_latex, office_latex
from xihe.documents.formats import read_document

FORMULAS = [
    r"f(x)=\begin{cases}1 & x>0\\0 & x\le 0\end{cases}+1",
    r"\begin{pmatrix}1&2\\3&4\end{pmatrix}\begin{bmatrix}a\\b\end{bmatrix}=\begin{vmatrix}a&b\\c&d\end{vmatrix}",
    r"\begin{aligned}a&=b\\&=c\end{aligned}",
    r"\left.\begin{matrix}a\\b\end{matrix}\right\}=c",
    r"\overline{AB}+\widehat{ABC}+\overrightarrow{AB}+\widetilde{xy}+\underline{ab}+\dot{x}+\ddot{y}+\hat{z}",
    r"\ln xy+\sin^2 x+\log_2 n+\lim_{x\to0}\max_i x",
    r"\{x\mid x>50\%\}\cup\{\#,\$,\&\}",
    r"\binom{n}{k}+\frac{a+b}{c}+\sqrt[3]{x}+{x^2}^3+{}_6^{14}C",
    r"\sum_{i=1}^n i+\int_0^1 x dx",
    r"\underbrace{a+b}_{n}+\overbrace{c+d}^{m}+\overset{k}{=}",
    r"\mathbb{R}+\mathbf{x}+\mathcal{L}+x\text{ for 5\% of all }y",
]


def pandoc(markdown, *flags):
    command = ["pandoc", "--fail-if-warnings", "--from", "markdown", "--mathml", *flags]
    return subprocess.run(command, input=markdown, capture_output=True, check=True, encoding="utf-8").stdout


def layout(markdown):
    """Each formula's characters and two-dimensional structure, in MathML without its spacing and plain groups."""

    def shape(node):
        if node.tag == "annotation":
            return ""
        text = re.sub(r"[\s\u200b\u2061]", "", node.text or "").replace("∣", "|")
        if node.tag in ("math", "semantics", "mrow", "mstyle", "mi", "mo", "mn", "mtext", "mspace"):
            return text + "".join(map(shape, node))
        return f"{node.tag}<{';'.join(map(shape, node))}>"

    return [shape(math) for math in etree.HTML("<meta charset=utf-8>" + pandoc(markdown)).iter("math")]


@pytest.mark.skipif(not shutil.which("pandoc"), reason="needs pandoc")
@pytest.mark.parametrize("suffix", ["docx", "pptx", "html"])
def test_pandoc_lays_out_what_is_read_as_it_lays_out_the_source(tmp_path, suffix):
    source, path = "\n\n".join(f"${latex}$" for latex in FORMULAS), tmp_path / f"a.{suffix}"
    pandoc(source, "--output", path)
    if suffix == "html":
        path.write_bytes(re.sub(rb"(?s)<annotation.*?</annotation>", b"", path.read_bytes()))
    expected = layout(source)
    assert len(expected) == len(FORMULAS) and layout(read_document(path, "rapidocr").text) == expected


def run(text, form=""):
    return f"<r><rPr>{form}</rPr><t>{text}</t></r>"


@pytest.mark.parametrize(
    ("xml", "latex"),
    [
        (
            f"<d><dPr><begChr val='{{'/><endChr val=''/></dPr><e><m><mr><e>{run(1)}</e><e>{run('x>0')}</e></mr>"
            f"<mr><e>{run(0)}</e><e>{run('else', '<nor/>')}</e></mr></m></e></d>{run('+1')}",
            r"\begin{cases}1 & x>0 \\ 0 & \text{else}\end{cases}+1",
        ),
        (
            f"<d><dPr><begChr val='{{'/><endChr val=''/></dPr><e><eqArr><e>{run('x&amp;=1')}</e><e>{run('y&amp;=2')}"
            "</e></eqArr></e></d>",
            r"\left\{\begin{aligned}x&=1 \\ y&=2\end{aligned}\right.",
        ),
        (f"<acc><e>{run('AB')}</e></acc><acc><e>{run('x')}</e></acc>", r"\widehat{AB}\hat{x}"),
        (f"<func><fName>{run('ln')}</fName><e>{run('xy')}</e></func>{run('{5%}')}", r"\ln xy\{5\%\}"),
        (
            f"<groupChr><groupChrPr><chr val='→'/><vertJc val='bot'/></groupChrPr><e>{run('Δ')}</e></groupChr>",
            r"\overset{Δ}{→}",
        ),
    ],
)
def test_office_equations_are_latex(xml, latex):
    assert office_latex(etree.XML(f"<oMath>{xml}</oMath>"), lambda node: node.findtext("t")) == latex


@pytest.mark.parametrize(
    ("xml", "latex"),
    [
        (
            "<mrow><mo>[</mo><mtable><mtr><mn>1</mn><mn>2</mn></mtr></mtable><mo>]</mo></mrow>",
            r"\begin{bmatrix}1 & 2\end{bmatrix}",
        ),
        ("<mover><mrow><mi>A</mi><mi>B</mi></mrow><mo>¯</mo></mover>", r"\overline{AB}"),
        ("<mi>ln</mi><mo>&#x2061;</mo><mi>x</mi><mo>{</mo><mi>kg</mi><mo>%</mo>", r"\ln x\{\mathrm{kg}\%"),
        ("<mmultiscripts><mi>C</mi><mprescripts/><mn>6</mn><mn>14</mn></mmultiscripts>", "{}_{6}^{14}C"),
        ("<menclose notation='top'><mi>A</mi></menclose>", r"\overline{A}"),
    ],
)
def test_mathml_is_latex(xml, latex):
    assert mathml_latex(etree.XML(f"<math>{xml}</math>")) == latex


@pytest.mark.parametrize(
    ("code", "latex"),
    [
        (r"\f((a+b),\r(3,2))+5%", r"\frac{(a+b)}{\sqrt[3]{2}}+5\%"),
        (r"\b\lc\{\rc\ (\a\vs4\al\co1(x=1,y=2))", r"\begin{cases}x=1 \\ y=2\end{cases}"),
        (r"\b\lc\[\rc\)(0,\f(1,2))", r"[0,\frac{1}{2})"),
        (r"\x\to(AB)+\o(AB,\s\up6(→))", r"\overline{AB}+\overrightarrow{AB}"),
        (r"\i\su(i=1,n,x\s\do4(i))", "∑_{i=1}^{n} x_{i}"),
    ],
)
def test_eq_fields_are_latex(code, latex):
    assert field_latex(code) == latex


@pytest.mark.parametrize(
    ("symbols", "source"),
    [
        ("x 2 ", "x^2"),
        ("a + b ", "a + b"),
        ("a α ", r"a \alpha"),
        ("f ( x ) − 1 ", "f(x) - 1"),
        ("x ^ ", r"\hat x"),
        ("\n x\n \n 3\n \n \n ", r"\sqrt[3]{x}"),
    ],
)
def test_the_source_is_found_in_mathml_that_lost_its_tags(symbols, source):
    assert flattened_latex(symbols + source) == source
