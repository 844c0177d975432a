import argparse

import pytest

from pdrouter.cli.arguments import bounded, port, positive_float, positive_int


@pytest.mark.parametrize(
    ("parse", "text", "want"),
    [(port, "1", 1), (port, "65535", 65535), (bounded(float, 0, 1), "0", 0.0)],
)
def test_a_bound_is_inside_the_range(parse, text, want):
    assert (parse(text), type(parse(text))) == (want, type(want))


@pytest.mark.parametrize(
    ("parse", "text", "wanted"),
    [
        (port, "65536", "a whole number from 1 to 65535"),
        (port, "", "a whole number from 1 to 65535"),
        (positive_int, "1.5", "a whole number of 1 or more"),
        (positive_int, "9" * 400, "a whole number of 1 or more"),
        (positive_float, "0", "a number above 0"),
        (positive_float, "inf", "a number above 0"),
        (bounded(float, 0, 1e6, above=True), "nan", "a number above 0, up to 1000000"),
    ],
)
def test_a_refusal_names_the_range(parse, text, wanted):
    with pytest.raises(argparse.ArgumentTypeError) as refusal:
        parse(text)
    assert str(refusal.value) == f"{text!r} is not {wanted}"
