import cftime
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chunkwright.cf.calendars import TimeSpan, parse_time_units

CALENDARS = ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]
units = st.builds(
    "{} since {:04d}-{:02d}-{:02d}{}".format,
    st.sampled_from(["days", "hours", "min", "seconds"]),
    st.sampled_from([1, 1500, 1581, 1583, 1900, 2000, 2024]),
    st.integers(1, 12),
    st.sampled_from([1, 15, 28]),
    st.sampled_from(["", " 06:30", "T12:00:30Z", " 00:00:00.5", " 3:00:00 -05:00", " 0:0:0 UTC"]),
)


@pytest.mark.filterwarnings("ignore::cftime.CFWarning")
@given(units, units, st.sampled_from(CALENDARS), st.integers(0, 10**5))
def test_a_converted_time_is_the_moment_that_cftime_reads(first, second, calendar, count):
    source, target = parse_time_units(first, calendar), parse_time_units(second, calendar)
    instants, span = source.instants(np.array([count])), TimeSpan(target.epoch_ns)
    span.add(instants)
    units = next(each for each in target.and_finer() if span.fits(each.unit_ns, np.dtype("i8")))
    converted = units.counts(instants, np.dtype("i8"))[0]
    assert cftime.num2date(converted, units.text, calendar) == cftime.num2date(
        count, first, calendar
    )


@pytest.mark.parametrize(
    ("text", "calendar"),
    [
        ("months since 2000-01-31", "standard"),
        ("days since 2001-02-29", None),
        ("days since 1582-10-10", "gregorian"),
        ("days since 2000-01-01", "none"),
        ("days since the flood", None),
        ("K", None),
    ],
)
def test_units_with_no_exact_meaning_are_not_parsed(text, calendar):
    assert parse_time_units(text, calendar) is None


def test_spellings_of_one_meaning_are_equal():
    assert parse_time_units("hr since 1990-1-1 1:0 +01", "Gregorian") == parse_time_units(
        "hours since 1990-01-01T00:00:00Z", None
    )
