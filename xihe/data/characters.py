"""What single characters say: is this Chinese, is it garbled, is it fit to train on."""

import re
import unicodedata

WIDE = "\u2e80-\u303f\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uff60\U00020000-\U0003ffff"

_CONTROL = "\x00-\x08\x0e-\x1f\x7f-\x9f"
_BROKEN = f"{_CONTROL}\ud800-\udfff\ufffd-\uffff"
_COLOUR_CODE = r"\x1b\[[\d;]*[mK]"  # in text saved from a terminal
_INVISIBLE = re.compile(f"{_COLOUR_CODE}|[{_BROKEN}\xad\u200b\u2060\ufeff]")
# Typesetters' ligatures, and the radicals that PDF fonts give in place of look-alike characters (⼈ for 人).
_LOOK_ALIKES = re.compile("[\ufb00-\ufb06\u2f00-\u2fd5\xa0]")
_NONSENSE = re.compile(
    f"[{_BROKEN}\ue000-\uefff\uf100-\uf8ff]"  # private use too, except the block of Word's bullets
    "|[\xa1-\xff\u0152-\u0192\u02c6\u02dc\u2018-\u2021\u2030\u2039\u203a\u20ac\u2122]{4,}"  # Chinese read as Western
    r"|(?:/[A-Za-z]{1,3}\d{1,5}){4,}"  # glyph names in place of characters
)


def width(text: str) -> int:
    """In columns, of which a Chinese character takes two."""
    return len(text) + len(re.findall(f"[{WIDE}]", text))


def is_garbled(text: str, suspects: int = 0) -> bool:
    """`suspects` counts further characters that the caller knows to be wrong."""
    # A rule of one repeated character (·····) is decoration.
    runs = (run for run in _NONSENSE.findall(text) if len(run) == 1 or len(set(run)) > 2)
    return suspects + sum(map(len, runs)) > 0.05 * len(text)


def clean(text: str) -> str:
    """One kind of line end, at most one blank line in a row, and nothing invisible."""
    text = _INVISIBLE.sub("", "\n".join(text.replace("\r\r\n", "\n").splitlines()))
    text = _LOOK_ALIKES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub("(?m)^[\uf000-\uf0ff]", "•", text)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n"))).strip()
