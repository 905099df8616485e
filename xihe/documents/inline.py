"""What stands inside a document's lines besides plain text: symbol fonts, pictures and unreadable equations."""

from mammoth.docx.dingbats import dingbats  # type: ignore[import-untyped]

EQUATION = "[equation]"
PICTURE = "[picture]"
PICTURES = f"picture(s) among the words, each marked {PICTURE}"  # as the log counts them
_SYMBOL_FONTS = {font.lower(): font for font, _ in dingbats}


def in_font(text: str, font: str) -> str:
    """Symbol and Wingdings draw μ, ≤ or ✓ for the codes of other characters, or for those codes plus 0xF000."""
    if not (name := _SYMBOL_FONTS.get(font.lower())):
        return text
    return "".join(chr(dingbats.get((name, ord(char) ^ 0xF000 * is_symbol_code(char)), ord(char))) for char in text)


def is_symbol_code(char: str) -> bool:
    return "\uf000" <= char <= "\uf0ff"
