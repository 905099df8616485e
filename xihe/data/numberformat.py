"""A spreadsheet's number as its format shows it: 3.1 as 3.10, 0.5 as 50%, 45352 as Mar-24 (ECMA-376, 18.8.31)."""

import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

# fmt: off
_MONTHS = [
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
]
# fmt: on
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|a/p|上午/下午|e[+-]|y+|m+|d+|h+|s+|a{3,}|.', re.I | re.S)
_DATE_PART = re.compile(r"\[?(y+|m+|d+|h+|s+|a{3,})]?", re.I)
_HALF_DAY = ("am/pm", "a/p", "上午/下午")
_DIGITS = ("0", "#", "?")
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)]", re.I)
# The long date and the time that follow the computer's region have no one look, whatever the rest of the format says.
_REGIONAL = {"f800": "yyyy-mm-dd", "x-sysdate": "yyyy-mm-dd", "f400": "hh:mm:ss", "x-systime": "hh:mm:ss"}


class UnknownFormat(Exception):
    """A format whose look is not worked out here, such as another calendar's."""


@lru_cache(1024)
def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, then those for negative ones, zero and text if the format has them."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and a locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if _COLOUR.fullmatch(token) or re.fullmatch("[_*].", token):
        return ""  # colour and padding
    if token.startswith("[") or token.lower() in ("e", "g", "b"):  # a condition, other numerals, or an era
        raise UnknownFormat
    return token[1:-1] if token.startswith('"') else token.removeprefix("\\")


def show_text(text: str, code: str) -> str:
    tokens = _sections(code)[-1]
    return "".join(text if token == "@" else _literal(token) for token in tokens) if "@" in tokens else text


def show_number(value: float, code: str, epoch: datetime) -> str:
    """A date or a time is a number of days since the workbook's `epoch`."""
    if locale := re.search(r"\[\$-0*([\w-]+)]", code):
        code = _REGIONAL.get(locale[1].lower(), code)
    sections = [tokens for tokens in _sections(code) if "@" not in tokens] or [["General"]]
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = sections[index]
    for token in (token for section in sections for token in section if token.startswith("[")):
        if not _DATE_PART.fullmatch(token):
            _literal(token)  # a condition in any section would change which one applies
    if any(map(_DATE_PART.fullmatch, tokens)):
        return _show_date(value, tokens, epoch).strip()
    text = _show_digits(Decimal(f"{abs(value):.15g}"), tokens).strip()
    needs_sign = value < 0 and (index == 0 or _only_colour_shows_sign(*sections[:2]))
    return f"-{text}" if needs_sign and re.search("[1-9]", text) else text  # never -0.00


def _only_colour_shows_sign(positive: list[str], negative: list[str]) -> bool:
    """As in 0.00;[Red]0.00, where no minus, bracket or word is added."""
    if list(filter(_COLOUR.fullmatch, positive)) == list(filter(_COLOUR.fullmatch, negative)):
        return False
    return set("".join(map(_literal, negative))) <= {*"".join(map(_literal, positive)), *_DIGITS, *"., "}


def _rounded(number: Decimal, places: int) -> Decimal:
    return number.quantize(Decimal(10) ** -places, ROUND_HALF_UP, Context(prec=400))


def _show_digits(number: Decimal, tokens: list[str]) -> str:
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(f"{float(number):.15g}" if token.lower() == "general" else _literal(token) for token in tokens)
    start, end = places[0] - (tokens[places[0] - 1 : places[0]] == ["."]), places[-1] + 1
    if fraction := re.fullmatch(r"([0#?]+\\? )?[0#?]+/(\?+|[1-9]\d*)(\D*)", "".join(tokens[start:])):
        whole, denominator, after = fraction.groups()
        before = "".join(map(_literal, tokens[:start]))
        return before + _show_fraction(number, bool(whole), denominator) + "".join(map(_literal, _TOKEN.findall(after)))
    number *= 100 ** tokens.count("%")
    while tokens[end : end + 1] == [","]:  # each comma after the digits divides by a thousand
        number, tokens = number / 1000, tokens[:end] + tokens[end + 1 :]
    pattern, power = tokens[start:end], ""
    if marker := next((token for token in pattern if token.lower() in ("e+", "e-")), None):
        pattern, width = pattern[: pattern.index(marker)], len(pattern) - pattern.index(marker) - 1
        step, _, decimals = (len(part) for part in "".join(pattern).partition("."))
        exponent = Context(decimals + 1, ROUND_HALF_UP).plus(number).adjusted() if number else 0
        exponent -= exponent % max(step, 1)
        sign = "-" if exponent < 0 else "+" * marker.endswith("+")
        number, power = number.scaleb(-exponent), f"{marker[0]}{sign}{abs(exponent):0{width}}"
    before, after = ("".join(map(_literal, part)) for part in (tokens[:start], tokens[end:]))
    return before + _fill(number, pattern) + power + after


def _fill(number: Decimal, pattern: list[str]) -> str:
    """0 stands for a digit, and # or ? for one that is left out if it is a needless zero."""
    left, right = (
        (pattern[: pattern.index(".")], pattern[pattern.index(".") + 1 :]) if "." in pattern else (pattern, [])
    )
    if any(token not in _DIGITS for token in right):
        raise UnknownFormat
    whole, _, decimals = f"{_rounded(number, len(right)):f}".partition(".")
    whole = whole.lstrip("0").zfill(len("".join(token for token in left if token in _DIGITS).lstrip("#?")))
    if "," in left:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:  # text may stand between the digits, as in 000-0000, and the first place takes all that are left
        shown = ""
        for token in reversed(left[1:]):
            whole, shown = (whole[:-1], whole[-1:] + shown) if token in _DIGITS else (whole, _literal(token) + shown)
        whole += shown
    return whole + "." * ("." in pattern) + decimals.rstrip("0").ljust(len("".join(right).rstrip("#?")), "0")


def _show_fraction(number: Decimal, is_mixed: bool, denominator: str) -> str:
    if denominator.isdigit():
        below = int(denominator)
    else:
        below = Fraction(number).limit_denominator(10 ** len(denominator) - 1).denominator
    above = int(_rounded(number * below, 0))
    if not is_mixed:
        return f"{above}/{below}"
    whole, above = divmod(above, below)
    return f"{whole or ''} {above}/{below}".strip() if above else str(whole)


def _show_date(days: float, tokens: list[str], epoch: datetime) -> str:
    codes = [token.lower() for token in tokens]
    decimals = codes.count("0")  # of a second
    seconds = _rounded(Decimal(repr(days)) * 86400, decimals)
    has_date = any(re.fullmatch("y+|d+|m{3,}", code) for code in codes)
    if not has_date <= days < 2_958_466:  # outside the years 1900 to 9999, a spreadsheet shows no real date
        raise UnknownFormat
    # Spreadsheets count a 29 February 1900 that never was.
    when = epoch + timedelta(days=days < 60 and epoch.year == 1899, seconds=int(seconds))
    hour = (when.hour % 12 or 12) if any(code in _HALF_DAY for code in codes) else when.hour
    locale = next((code[:-1].partition("-")[2] for code in codes if code.startswith("[$")), "409")
    is_english = bool(re.fullmatch(r"\d?[0-9a-f]09|en.*|", locale))
    is_chinese = locale in ("804", "zh-cn")
    if re.fullmatch(r"[0-9a-f]{5,}|.*,.*", locale) and not re.fullmatch(r"0*1?0[0-9a-f]{3}", locale):
        raise UnknownFormat  # another calendar, or other numerals
    units = [(at, code.strip("[")[0]) for at, code in enumerate(codes) if _DATE_PART.fullmatch(code)]
    fraction = iter(f"{seconds:f}".partition(".")[2])

    def show(at: int, code: str) -> str:
        if code == "0":
            return next(fraction)
        if code in _HALF_DAY:
            return ("上午/下午" if is_chinese else code.upper()).split("/")[when.hour >= 12]
        if not _DATE_PART.fullmatch(code):
            return _literal(tokens[at])
        unit, length = code.strip("[")[0], len(code.strip("[]"))
        if code.startswith("["):  # elapsed time
            return f"{int(seconds) // {'h': 3600, 'm': 60, 's': 1}.get(unit, 86400):0{length}}"
        if unit == "y":
            return str(when.year) if length > 2 else f"{when.year % 100:02}"
        if unit == "a":
            return "星期" * (length > 3) + "一二三四五六日"[when.weekday()]
        if unit in "md" and length > 2:
            if not is_english:
                raise UnknownFormat
            name = _MONTHS[when.month - 1] if unit == "m" else _DAYS[when.weekday()]
            return name[:3] if length == 3 else name[0] if code == "mmmmm" else name
        order = units.index((at, unit))
        is_minute = (order > 0 and units[order - 1][1] == "h") or any(u == "s" for _, u in units[order + 1 : order + 2])
        number = {"m": when.minute if is_minute else when.month, "d": when.day, "h": hour, "s": when.second}[unit]
        return f"{number:0{min(length, 2)}}"

    return "".join(show(at, code) for at, code in enumerate(codes))
