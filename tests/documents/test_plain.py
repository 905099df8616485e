import pytest

from xihe.documents.formats import BLOCK, Reading, read_document

CODE = """    indented = "from the first line"
Run the setup as follows. It takes a minute.

import numpy as np, pandas as pd, sys
from sklearn.linear_model import Ridge
model = Ridge(alpha=1.0, solver="auto")
model.fit(train_features, train_labels)


def main():
\tif x:
\t\treturn 1
　　床前明月光，疑是地上霜，举头望明月，
低头思故乡。"""


def read(path, content):
    path.write_bytes(content)
    return read_document(path, "rapidocr")


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("copies", [1, 600])
def test_lines_blank_lines_and_indentation_stay_as_typed(tmp_path, name, newline, copies):
    text = "\n".join([CODE] * copies)
    assert read(tmp_path / name, text.replace("\n", newline).encode()) == Reading(text)


def test_a_line_longer_than_a_block_stays_one_line(tmp_path):
    text = "a b " * BLOCK + "end"
    assert read(tmp_path / "a.txt", text.encode()) == Reading(text)


def test_a_large_pasted_picture_goes_whole(tmp_path):
    text = f"Before ![leaf](data:image/png;base64,{'iVBO' * 2 * BLOCK}) after\nand below"
    assert read(tmp_path / "a.md", text.encode()).text == "Before ![leaf]() after\nand below"


def test_real_markdown_is_unchanged(real_data):
    path = real_data / "documents" / "zh_d2l_probability.md"
    assert read_document(path, "rapidocr").text == path.read_text(encoding="utf-8").strip()
