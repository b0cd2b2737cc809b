"""How returns are written."""

import math

import pytest

from trustclip.formatting import format_number


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-69_510.2, "-69,510"),
        (-5.04e7, "-50,400,000"),
        (999.999, "1,000"),
        (487.354, "487.35"),
        (3, "3.00"),
        (0.5, "0.50"),
        (0.9951, "0.995"),
        (-0.001234, "-0.00123"),
        (-0.0, "0.00"),
        (2.5e-9, "2.5e-09"),
        (1e30, "1e+30"),
        (math.nan, "nan"),
        (-math.inf, "-inf"),
    ],
)
def test_a_number_reads_plainly_in_any_units(value, text):
    assert format_number(value) == text
