"""CSV, Excel, Parquet and text files, as people save them."""

import csv
import datetime
import gzip
import io
import re
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from xihe.base.errors import UserError
from xihe.data import excel, textfile
from xihe.data.layouts import parse_record
from xihe.data.reader import read_records
from xihe.data.sources import find_files
from xihe.dataset import load_data

EXCHANGES = [
    ["退货需要几天？", "一般是三到五个工作日，\n节假日顺延。"],
    ['Code, or "PIN"; which?', "007"],
    ["Region?", "NA"],
    ["Price?", "3.10"],
]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(path, content=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    records = read_records(path, parse_record)
    return [record.text if record.kind == "text" else [turn.content for turn in record.turns] for record in records]


TABLE = [["question", "answer"], *EXCHANGES]
SAVED_AS = {
    "clean.csv": as_csv(TABLE),
    "bom.csv": as_csv(TABLE).encode("utf-8-sig"),
    "crlf.csv": as_csv(TABLE).replace("\n", "\r\n"),
    "gbk.csv": as_csv([["问题", "答案"], *EXCHANGES]).encode("gbk"),
    "utf16.tsv": as_csv(TABLE, delimiter="\t").encode("utf-16"),
    "semicolons.CSV": "sep=;\n" + as_csv(TABLE, delimiter=";"),
    "spaced.csv": as_csv(TABLE, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "letters.csv": as_csv([["Q", "A"], *EXCHANGES]),
    "plural.csv": as_csv([["Questions", "Answers"], *EXCHANGES]),
    "unicode text.txt": as_csv(TABLE, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "all quoted.tsv": as_csv(TABLE, delimiter="\t", quoting=csv.QUOTE_ALL),
    "metadata.csv": as_csv([["Author", "Li"], ["Date", "2024-03-01"], *TABLE]),
    "tabs.csv": as_csv(TABLE, delimiter="\t"),
    "title.csv": as_csv([["FAQ, second draft", ""], [], [" Question", "ANSWER "], *EXCHANGES]),
    "blanks.csv": as_csv([*TABLE[:2], [], ["", " "], *TABLE[2:]]),
    "joined.csv": as_csv([*TABLE[:3], TABLE[0], *TABLE[3:]]),
    "more columns.csv": as_csv(
        [["", "answer", "question", "note"], *([n, a, q] for n, (q, a) in enumerate(EXCHANGES))]
    ),
    "packed.csv.gz": gzip.compress(as_csv(TABLE).encode(), mtime=0),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(tmp_path / name, SAVED_AS[name]) == EXCHANGES


CELL = st.text('a好é,;|\t"\n 0', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_value_comes_back_as_it_was_typed(tmp_path_factory, rows, separator):
    content = as_csv([TABLE[0], *rows], delimiter=separator)
    if separator == "\t" and content.count("\n") > len(rows) + 1:  # if each line is a whole row, it is read as one
        assume(any(line.count("\t") != 1 for line in content.split("\n") if line.strip("\t")))
    assert read(tmp_path_factory.getbasetemp() / "any.csv", content) == [list(row) for row in rows]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title,body\nx,y\n", "needs a header row .* have: title, body"),
        ("question,answer\nQ,A\nQ,yes, of course\n", "line 3: the row has more cells"),
        ('question,answer\nQ,"A\nQ2,A2\n', "line 2: a quote is unclosed"),
        ('question,answer\nQ,"two\nlines"\nQ2\n', r"line 4: turn 2 \(assistant\) is empty"),
        ("question,answer,Answer\nQ,A,B\n", "line 2: .* 'answer' twice"),
        ("Question,A,B,C,D,Answer\nQ,w,x,y,z,B\n", "multiple-choice"),
        (b"question,answer\n" + (b"Q," + b"A" * 1000 + b"\n") * 1200 + "问,答\n".encode("gbk"), "mixes encodings"),
    ],
    ids=range(7),
)
def test_a_table_that_could_be_misread_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "faq.csv", content)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "Hidden" else "visible"
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            for column, cell in enumerate(row, 1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, column).number_format = cell[1]
    book.save(path)
    return path


def test_every_visible_sheet_with_a_header_is_read_and_no_table_is_passed_over(tmp_path):
    sheets = {"Notes": [["Read me"]], "A": [["FAQ"], [], *TABLE[:3]], "Hidden": TABLE, "B": [TABLE[0], *TABLE[3:]]}
    assert read(workbook(tmp_path / "faq.xlsx", **sheets)) == EXCHANGES
    with pytest.raises(UserError, match="sheet More: no known header among Title, Body"):
        read(workbook(tmp_path / "faq.xlsx", **sheets, More=[["Title", "Body"], *EXCHANGES]))


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        (42, "42"),
        (0.1 + 0.2, "0.3"),
        (13800138000, "13800138000"),
        ((3.1, "0.00"), "3.10"),
        ((2.675, "0.00_ "), "2.68"),
        ((7, "000"), "007"),
        ((0.5, "0%"), "50%"),
        ((-1234567.5, "#,##0.0"), "-1,234,567.5"),
        (True, "TRUE"),
        ((datetime.time(9, 30), "hh:mm"), "09:30"),
        (datetime.date(2024, 3, 1), "2024-03-01"),
        ((datetime.date(2024, 3, 1), "mm-dd-yy"), "2024-03-01"),  # the short date of the reader's own region
        ((datetime.date(2024, 3, 1), "mmm-yy"), "Mar-24"),
        ((datetime.date(2027, 5, 4), 'm"月"d"日"'), "5月4日"),
        ((datetime.time(21, 0), "h:mm AM/PM"), "9:00 PM"),
        ((datetime.timedelta(hours=36, minutes=5), "[h]:mm"), "36:05"),
        ((19.9, '"$"#,##0.00'), "$19.90"),
        ((-1200, openpyxl.styles.numbers.BUILTIN_FORMATS[44]), "$(1,200.00)"),
        (("Li", '"Dr "@'), "Dr Li"),
    ],
)
def test_a_spreadsheets_value_is_the_one_that_it_shows(tmp_path, cell, shown):
    assert read(workbook(tmp_path / "a.xlsx", A=[TABLE[0], ["Q", cell]])) == [["Q", shown]]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("#N/A", "holds the error"),
        ((5, "[DBNum2]0"), "Format it as text"),
        ("=1+1", "B2 holds a formula that was never calculated. Open and save"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named_only_if_it_is_used(tmp_path, cell, cause):
    assert read(workbook(tmp_path / "a.xlsx", A=[[*TABLE[0], "price"], ["Q", "A", cell]])) == [["Q", "A"]]
    with pytest.raises(UserError, match=f"sheet A, row 2: .*{cause}"):
        read(workbook(tmp_path / "b.xlsx", A=[TABLE[0], ["Q", cell]]))


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(excel, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to more"):
        read(workbook(tmp_path / "a.xlsx", A=TABLE))


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xlsx", "damaged"), ("a.parquet", "damaged"), ("a.xls", "Save it as"), ("a.pdf", "prepare_text")],
)
def test_a_file_that_is_not_read_says_why(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, "question,answer\n")


def test_parquet_with_nested_messages_and_columns_that_some_rows_lack(tmp_path):
    nested = {"messages": [{"role": "user", "content": "Q", "tool_calls": None}, {"role": "assistant", "content": "A"}]}
    empty = dict.fromkeys(("messages", "question", "answer"))
    rows = [empty | nested, empty | {"question": "1+1?", "answer": 2}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [["Q", "A"], ["1+1?", "2"]]


POEM = "床前明月光，疑是地上霜。\n举头望明月，低头思故乡。"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("repeats", [1, 30_000], ids=["short", "long"])
def test_a_text_file_is_a_document_in_any_usual_encoding(tmp_path, encoding, repeats):
    text = "\n".join([POEM] * repeats)
    assert "\n".join(read(tmp_path / "a.txt", f"{text}\n".replace("\n", "\r\n").encode(encoding))) == text


def test_a_long_text_file_is_cut_at_line_ends_and_stays_one_source(tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "CHARS_PER_DOCUMENT", 20)
    assert read(tmp_path / "a.txt", f"{POEM}\n" * 3) == [POEM] * 3
    assert len({record.origin for record in read_records(tmp_path / "a.txt", parse_record)}) == 1


def test_json_saved_as_text_is_read_as_json_and_a_link_is_not(tmp_path):
    assert read(tmp_path / "a.txt", '{"text": "one"}\n{"text": "two"}'.encode("utf-16")) == ["one", "two"]
    assert read(tmp_path / "a.md", "[Home](index.md) {x}") == ["[Home](index.md) {x}"]


def test_the_same_bytes_under_another_suffix_are_not_served_from_the_cache(tmp_path, tokenizer):
    for name, kind in (("a.csv", "chat"), ("a.txt", "text")):
        (tmp_path / name).write_text(as_csv(TABLE), encoding="utf-8")
        assert load_data([str(tmp_path / name)], tokenizer, 64).kind == kind


def test_a_readme_counts_only_in_a_folder_without_rows(tmp_path):
    for name, content in {"README.md": "About", "credits.tsv": "title\tauthor\n", "~$faq.xlsx": "lock"}.items():
        (tmp_path / name).write_text(content)
    assert find_files([str(tmp_path)]) == [tmp_path / "README.md"]
    (tmp_path / "scan.pdf").touch()
    with pytest.raises(UserError, match="prepare_text"):
        find_files([str(tmp_path)])
    (tmp_path / "faq.csv").write_text("question,answer\n")
    assert find_files([str(tmp_path)]) == [tmp_path / "faq.csv"]


@pytest.mark.parametrize(
    "content",
    [
        "id,type,content\n1,text,Prime the pump.\n2,text,Close the valve.\n3,table,Flow is 3 litres.\n",
        "type,body\ntext,Hello\ntable,World\n",
        ",type,body\n0,text,Hello\n",
        "type,body\n\ntext,Prime the pump.\n\ntable,Flow\n",
        "Parts\nid,type,body\n1,image,a\n2,text,b\n3,image,c\n",
        "id,type,grade\n1,question,A\n2,task,B\n",
        "1,text,Prime the pump.\n2,table,Flow\n",
        "word\napple\ntext\npear\n",
    ],
)
def test_a_data_row_is_never_taken_for_the_header(tmp_path, monkeypatch, content):
    def is_header(names):
        return "text" in names or {"question", "a"} <= set(names)

    monkeypatch.setattr("xihe.data.formats.is_layout", is_header)
    with pytest.raises(UserError, match=r"needs a header row .* have: (id, type|type, body|1, text|word)"):
        read(tmp_path / "a.csv", content)


@pytest.mark.parametrize(
    "above", ["", "Corpus\n", "Corpus\nSecond draft\n\n", "Author,Li\n\n"], ids=["none", "title", "two", "pair"]
)
@pytest.mark.parametrize("table", ["text\nOne\nTwo\n", "id,text\n1,One\n2,Two\n"], ids=["narrow", "wide"])
def test_a_header_of_one_known_word_is_found_under_a_title(tmp_path, capsys, above, table):
    assert read(tmp_path / "a.csv", above + table) == ["One", "Two"]
    assert ("above the header" in capsys.readouterr().err) == bool(above)


@pytest.mark.parametrize(
    "rows",
    [
        [['"Stop," she said. Who?', "Ann"], ["Q", "A"]],
        [['"Unclosed', "A"], ["Q", "A2"]],
        [["Opens with?", '"A quote'], ["Q", "A2"], ["Size?", '12"']],
        [["Title?", '"Hamlet"'], ["Q", "A2"]],
    ],
)
@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_a_tab_separated_value_may_open_with_a_quote(tmp_path, rows, name):
    typed = "".join("\t".join(row) + "\n" for row in [TABLE[0], *rows])
    assert read(tmp_path / name, typed) == rows
    assert read(tmp_path / name, as_csv([TABLE[0], *rows], delimiter="\t")) == rows


def test_prose_that_has_a_table_in_it_stays_a_document(tmp_path):
    prose = "How to write the file\nUse two columns:\nquestion\tanswer\nWhy?\tBecause.\nThen save it."
    assert read(tmp_path / "a.txt", prose) == [prose]


@pytest.mark.parametrize(
    ("rows", "encoding"),
    [
        ([["What’s the policy?", "You can’t return it."], ["How do I store it?", "Below 25°C."]], "cp1252"),
        ([["How much?", "½ cup"]], "cp1252"),
        ([["What is the A股 market?", "Mainland shares."], ["What is a U盘 for?", "Files."]], "utf-8"),
        ([["What does Ã© mean?", "It is é, misread."]], "utf-8"),
        ([*[["How do I reset it?", "Hold the button."]] * 9, ["What is 机器学习方法?", "A field."]], "gbk"),
        ([["Ready？", "Yes，go。"]], "gbk"),
        ([["What’s the “policy”?", "You can’t return it. Wait 1–2 days, and keep it below 25°C."]], "gbk"),
        ([["Как дела?", "Всё хорошо, спасибо за вопрос."]], "cp1251"),
        ([["天気は？", "今日はいい天気ですね。"]], "shift_jis"),
    ],
)
def test_a_small_table_is_read_in_its_own_encoding(tmp_path, capsys, rows, encoding):
    assert read(tmp_path / "a.csv", as_csv([TABLE[0], *rows]).encode(encoding)) == rows
    assert ("read as" in capsys.readouterr().err) == (encoding != "utf-8")


@pytest.mark.parametrize(
    "content", [POEM.encode()[:-1], "It’s Ann’s, isn’t it? ".encode() + b"Caf\xe9 too."], ids=["cut", "stray byte"]
)
def test_damaged_utf8_is_refused_and_not_read_as_another_encoding(tmp_path, content):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read(tmp_path / "a.txt", content)


def test_utf8_is_read_without_chardet_wherever_the_head_ends(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    for size in range(1, 9):
        monkeypatch.setattr(textfile, "HEAD_BYTES", size)
        assert read(tmp_path / "a.txt", POEM) == [POEM]


def edited(path, rows, merge=(), hide=()):
    book = openpyxl.load_workbook(workbook(path, A=rows))
    for cells in merge:
        book["A"].merge_cells(cells)
    for key in hide:
        (book["A"].row_dimensions if isinstance(key, int) else book["A"].column_dimensions)[key].hidden = True
    book.save(path)
    return path


TASKS = [
    ["instruction", "input", "output"],
    *(["Translate", "cat", "chat"], [None, "dog", "chien"], [None, "bird", "oiseau"]),
    *(["Plural", "cat", "cats"], [None, "dog", "dogs"]),
]
TASK_CHATS = [
    *(["Translate\ncat", "chat"], ["Translate\ndog", "chien"], ["Translate\nbird", "oiseau"]),
    *(["Plural\ncat", "cats"], ["Plural\ndog", "dogs"]),
]


def test_a_merged_cell_counts_in_each_row_that_it_spans(tmp_path):
    assert read(edited(tmp_path / "a.xlsx", TASKS, ["A2:A4", "A5:A6"])) == TASK_CHATS
    assert read(edited(tmp_path / "a.xlsx", TASKS, ["A2:A4", "A5:A6"], hide=[2])) == TASK_CHATS[1:]


def test_a_merged_title_a_tall_header_and_a_tall_row_each_count_once(tmp_path):
    rows = [["FAQ", None], TABLE[0], [None, None], ["Q1", "A1"], [None, None], ["Q2", "A2"]]
    merge = ["A1:B1", "A2:A3", "B2:B3", "A4:A5", "B4:B5"]
    assert read(edited(tmp_path / "a.xlsx", rows, merge)) == [["Q1", "A1"], ["Q2", "A2"]]


def test_what_is_hidden_is_left_out_and_named_from_the_cache_too(tmp_path, tokenizer, capsys):
    rows = [["question", "input", "answer"], ["Q1", "draft", "A1"], ["Old?", "", "old"], ["Q2", "draft", "A2"]]
    path = edited(tmp_path / "a.xlsx", rows, hide=[3, "B"])
    assert read(path) == [["Q1", "A1"], ["Q2", "A2"]]
    for _ in range(2):
        capsys.readouterr()
        assert len(load_data([str(path)], tokenizer, 64)) == 2
        said = capsys.readouterr().err
        assert "left out 1 hidden row(s) of sheet A" in said and "hidden column(s) B" in said


def patched(path, *replacements):
    """For what other programs write and openpyxl does not."""
    with zipfile.ZipFile(path) as before:
        parts = {name: before.read(name).decode() for name in before.namelist()}
    for old, new in replacements:
        assert any(re.search(old, text) for text in parts.values())
        parts = {name: re.sub(old, new, text) for name, text in parts.items()}
    with zipfile.ZipFile(path, "w") as after:
        for name, text in parts.items():
            after.writestr(name, text)
    return path


def test_a_date_format_that_chinese_excel_names_by_number_alone(tmp_path):
    patched(workbook(tmp_path / "b.xlsx", A=[TABLE[0], ["Q", (45352, "0.00")]]), ('numFmtId="2"', 'numFmtId="31"'))
    assert read(tmp_path / "b.xlsx") == [["Q", "2024年3月1日"]]


def test_a_workbook_that_counts_days_from_1904(tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", A=[TABLE[0], ["Q", datetime.date(2024, 3, 1)]]))
    book.epoch = openpyxl.utils.datetime.MAC_EPOCH
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [["Q", "2024-03-01"]]


def test_an_empty_row_sets_a_header_apart_from_the_notes_above_it(tmp_path):
    assert read(workbook(tmp_path / "a.xlsx", A=[["Author", "Li"], [], ["id", "text"], [1, "One"]])) == ["One"]


def formatted(text, **font):
    return TextBlock(InlineFont(**font), text)


def test_raised_and_lowered_text_is_spelled_out_and_struck_out_text_is_left_out(tmp_path, capsys):
    rows = [
        ["question", "input", "answer"],
        ["Error?", None, CellRichText("10", formatted("-3", vertAlign="superscript"))],
        ["Term?", None, CellRichText(formatted("x", b=True), formatted("i", vertAlign="subscript"))],
        ["Price?", None, CellRichText(formatted("100", strike=True), "80元")],
        ["Size?", "draft", CellRichText("5", formatted("6", strike=False))],  # as Excel saves a struck-out start
        ["Old?", None, 7],
        ["Older?", None, "No"],
    ]
    book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", A=rows), rich_text=True)
    for cell in ("B5", "C5", "C6", "A7", "C7"):
        book["A"][cell].font = openpyxl.styles.Font(strike=True)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [["Error?", "10^-3"], ["Term?", "x_i"], ["Price?", "80元"], ["Size?", "6"]]
    assert "left out 6 struck-out passage(s), 2 struck-out row(s) of sheet A" in capsys.readouterr().err


def test_formatting_is_read_from_shared_strings_too(tmp_path):
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    path = patched(
        workbook(tmp_path / "a.xlsx", A=[TABLE[0], ["Q", 0]]),
        ('r="B2" t="n"', 'r="B2" t="s"'),
        ('<Default Extension="xml"', f'<Override PartName="/xl/s.xml" ContentType="{kind}"/>\\g<0>'),
    )
    runs = '<r><t>m</t></r><r><rPr><vertAlign val="superscript"/></rPr><t>2</t></r>'
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("xl/s.xml", f'<sst xmlns="{openpyxl.xml.constants.SHEET_MAIN_NS}"><si>{runs}</si></sst>')
    assert read(path) == [["Q", "m^2"]]


@pytest.mark.parametrize(
    ("cell", "calculation", "question"),
    [
        ("><f>D2</f><v/>", 'calcId="124519" fullCalcOnLoad="1"', None),
        (' t="str"><f>D2</f>', 'calcId="191029"', None),
        ("><f>D2</f><v>0</v>", 'calcId="124519" fullCalcOnLoad="1"', None),
        ("><f>D2</f><v>4</v>", 'calcId="124519" fullCalcOnLoad="1"', "Q\n4"),
        ("><v>0</v>", 'calcId="124519" fullCalcOnLoad="1"', "Q\n0"),
        ("><f>D2</f><v>0</v>", 'calcId="124519"', "Q\n0"),
        ("><f>D2</f><v>0</v>", 'calcId="144525" fullCalcOnLoad="1"', "Q\n0"),
        (' t="str"><f>""</f><v></v>', 'calcId="191029"', "Q"),
    ],
    ids=["empty", "absent", "placeholder", "given", "no formula", "zero", "zero to recalculate", "empty text"],
)
def test_a_formula_counts_only_with_a_calculated_result(tmp_path, cell, calculation, question):
    path = workbook(tmp_path / "a.xlsx", A=[TASKS[0], ["Q", 1, "A"]])
    patched(path, ('<c r="B2".*?</c>', f'<c r="B2"{cell}</c>'), ("<calcPr.*?/>", f"<calcPr {calculation}/>"))
    if question:
        assert read(path) == [[question, "A"]]
    else:
        with pytest.raises(UserError, match=r"cell B2 holds a formula .* Open and save"):
            read(path)


@pytest.mark.parametrize(
    ("rows", "merge", "said"),
    [
        ([[*TABLE[0], "type"], ["Q", "A", "x", "y"]], ["C1:D1"], "not using the field(s) type"),
        (
            [[*TABLE[0], "type"], [None, None, "main", "sub"], ["Q", "A", "x", "y"]],
            ["A1:A2", "B1:B2", "C1:D1"],
            "not using the field(s) type",
        ),
        ([["FAQ", *TABLE[0]], [None, "Q", "A"]], ["A1:A2"], "not using the field(s) faq"),
        ([TABLE[0], ["Q", None, "A"]], ["B1:C1"], ""),
        ([TABLE[0], ["Q", "A", "A note"], [None, None, None, "More"]], [], "not using the column(s) C, D,"),
        ([TABLE[0], ["1. Accounts"], ["Q", "A"], ["2. Bills"]], ["A2:B2", "A4:C5"], "left out 2 heading(s)"),
    ],
    ids=["wide header", "two rows", "label at the side", "wide answer", "notes", "sections"],
)
def test_what_stands_around_a_table_is_named_and_not_trained_on(tmp_path, capsys, rows, merge, said):
    assert read(edited(tmp_path / "a.xlsx", rows, merge)) == [["Q", "A"]]
    assert said in (printed := capsys.readouterr().err) and bool(said) == bool(printed)


def test_a_csv_column_with_no_name_is_named_as_unused(tmp_path, capsys):
    assert read(tmp_path / "a.csv", "question,answer,\nQ,A,A note\n,,More\n") == [["Q", "A"]]
    assert "not using the column(s) C," in capsys.readouterr().err


def test_two_values_under_one_used_header_are_refused_with_the_cause(tmp_path):
    rows = [TABLE[0], [None, "short", "long"], ["Q", "A", "A at length"]]
    with pytest.raises(UserError, match="row 3: the header 'answer' is merged over 2 values"):
        read(edited(tmp_path / "a.xlsx", rows, ["A1:A2", "B1:C1"]))


def test_a_wide_cell_that_is_data_is_not_taken_for_a_heading(tmp_path):
    assert read(edited(tmp_path / "a.xlsx", [["text", "source"], ["One"]], ["A2:B2"])) == ["One"]
    with pytest.raises(UserError, match=r"turn 2 \(assistant\) is empty"):
        read(edited(tmp_path / "a.xlsx", [TASKS[0], ["Say hi"]], ["A2:B2"]))
