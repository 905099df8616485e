"""The expected texts are those of the JavaScript library numfmt, less its padding."""

from datetime import datetime

import pytest

from xihe.data.numberformat import UnknownFormat, show_number

EPOCH = datetime(1899, 12, 30)


@pytest.mark.parametrize(
    ("code", "value", "shown"),
    [
        ("0.00", -0.004, "0.00"),
        ("#.##", 0.5, ".5"),
        ("0.0#", 1, "1.0"),
        ("0.00E+00", 999.999, "1.00E+03"),
        ("##0.0E+0", 0.004, "4.0E-3"),
        ("# ?/?", 2.675, "2 2/3"),
        ("# ?/8", 0.5, "4/8"),
        ("$#,##0_);[Red]($#,##0)", -1234567.5, "($1,234,568)"),
        ('"$"#,##0.00', -1, "-$1.00"),
        ('"¥"#,##0.00;"¥"\\-#,##0.00', -1, "¥-1.00"),
        ("#,##0.00\\ [$€-1]", 19.9, "19.90 €"),
        ('0;;"none"', 0, "none"),
        ('0.0,,"M"', 5551234567, "5551.2M"),
        ("(###) ###-####", 5551234567, "(555) 123-4567"),
        ('General" m"', 19.9, "19.9 m"),
        ("dd/mm/yyyy", 45352, "01/03/2024"),
        ("[$-409]mmmm\\ d\\,\\ yyyy;@", 45352, "March 1, 2024"),
        ("ddd d mmm", 45352, "Fri 1 Mar"),
        ("yyyy-mm-dd h:mm:ss", 45657.99999999, "2025-01-01 0:00:00"),
        ("h:mm AM/PM", 45352, "12:00 AM"),
        ("mm:ss.0", 45352.0000116, "00:01.0"),
        ("[h]:mm:ss", 1.5, "36:00:00"),
    ],
)
def test_a_number_is_shown_in_its_format(code, value, shown):
    assert show_number(value, code, EPOCH) == shown


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("[DBNum2]General", 5),
        ("[>=100]0;0.00", -5),
        ("[$-407]d. mmmm", 45352),
        ('[$-411]ggge"年"m"月"', 45352),
        ("[$-1070000]d/m/yyyy", 45352),
        ("yyyy-mm-dd", -1),
        ("yyyy-mm-dd", 1e300),
    ],
)
def test_a_look_that_is_not_known_is_never_guessed(code, value):
    with pytest.raises(UnknownFormat):
        show_number(value, code, EPOCH)


@pytest.mark.parametrize(
    ("code", "value", "shown"),
    [
        ("0.00;[Red]0.00", -5, "-5.00"),
        ("0.00;[Red]0.00", -0.001, "0.00"),
        ('"¥"#,##0_);[RED]"¥"0.0', -5, "-¥5.0"),
        ("[Color 10]0%;0%", -0.5, "-50%"),
        ("General;[Red]General", -5, "-5"),
        ("0;[Red]\\-0", -5, "-5"),
        ('[Green]"▲"0;[Red]"▼"0', -5, "▼5"),
        ("0;0", -5, "5"),
        ("[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", 45352, "2024-03-01"),
        ("[$-x-sysdate]dddd, mmmm dd, yyyy", 45352, "2024-03-01"),
        ("[$-F400]h:mm:ss\\ AM/PM", 0.875, "21:00:00"),
        ("[$-x-systime]h:mm:ss AM/PM", 0.875, "21:00:00"),
    ],
)
def test_a_look_that_depends_on_colour_or_region_keeps_its_meaning(code, value, shown):
    """These texts follow our own rule, not numfmt."""
    assert show_number(value, code, EPOCH) == shown
