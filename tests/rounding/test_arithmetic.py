"""The bound holds in exact arithmetic, the two kernels agree, and limits are read as typed."""

import zlib
from fractions import Fraction

import numpy as np
import pytest

import chunkwright as cw
from chunkwright.cf.quantization import Rounder, Rounding, Validity
from chunkwright.codecs import rounding
from chunkwright.codecs.deflate import Deflate
from chunkwright.model.pipeline import Sample
from chunkwright.views.rounding.accuracy import Accuracy, Limit


def hard_values(rng, dtype, scale):
    """Any bits, ordinary values, ties and their neighbours, and both ends of the type."""
    kind, size = np.finfo(dtype), np.dtype(dtype).itemsize
    with np.errstate(all="ignore"):
        ties = (rng.integers(-64, 64, 20) * 2.0 ** np.floor(np.log2(scale)) / 2).astype(dtype)
        ends = np.array([kind.max, kind.smallest_normal, kind.smallest_subnormal, 0, np.inf], dtype)
        edges = np.concatenate([ties, ends, -ends])
        return np.concatenate(
            [
                np.frombuffer(rng.bytes(30 * size), dtype),
                rng.integers(1, 2**kind.nmant, 8).astype(f"u{size}").view(dtype),
                (rng.normal(size=30) * scale * 20).astype(dtype),
                edges,
                np.nextafter(edges, dtype(0)),
                np.array([np.nan, 15 * 2.0**119], dtype),
            ]
        )


def check_at_random(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.float16, np.float32, np.float64)[seed % 3]
    kind = np.finfo(dtype)
    exponent = rng.uniform(-8, 8) if seed % 2 else rng.uniform(kind.minexp - 20, kind.maxexp - 1)
    scale, share = max(2.0**exponent, 5e-324), f"{10 ** rng.uniform(-5, 1.9):.2g}"
    bits = int(rng.integers(1, kind.nmant))
    options, allowed = [
        ((scale, None), lambda x: Fraction(scale)),
        ((f"{share}%", None), lambda x: abs(x) * Fraction(share) / 100),
        ((None, bits), lambda x: abs(x) / 2 ** (bits + 1)),
    ][rng.integers(3)]
    ((_, limit),) = Accuracy.parse(*options).limits
    if (precision := limit.rounding(np.dtype(dtype))) is None:
        return 0
    old = hard_values(rng, dtype, scale)
    free = old.copy()
    Rounder(precision, Validity.of(old.dtype, {}, None))(free)
    # The fills are where other values would land, and the range ends between two such places.
    fill, missing = rng.choice(free[np.isfinite(free)], 2)
    low, high = np.sort(rng.choice(old[np.isfinite(old)], 2))
    attrs = {"_FillValue": fill, "missing_value": [missing]}
    attrs |= {"valid_range": np.array([low, high])} if rng.random() < 0.5 else {}
    rounder, new, twin = (
        Rounder(precision, Validity.of(old.dtype, attrs, fill)),
        old.copy(),
        old.copy(),
    )
    largest = rounder(new)
    assert rounding.round_with_numpy(twin, rounder._rule) == largest
    assert twin.tobytes() == new.tobytes()

    def is_data(x):
        ranged = "valid_range" not in attrs or low <= x <= high
        return np.isfinite(x) and ranged and float(x) not in (fill, missing, 15 * 2.0**119)

    errors = [Fraction(0)]
    for x, y in zip(old, new, strict=True):
        if is_data(x):
            errors.append(abs(Fraction(float(y)) - Fraction(float(x))))
            assert is_data(y) and errors[-1] <= allowed(Fraction(float(x))), (seed, x, y)
        else:
            assert x.tobytes() == y.tobytes(), (seed, x, y)
    assert largest == pytest.approx(float(max(errors)), rel=float(kind.eps), abs=0)
    assert rounder(twin) == 0 and twin.tobytes() == new.tobytes()
    return np.count_nonzero(errors)


def test_the_bound_holds_for_every_cell():
    assert sum(map(check_at_random, range(200))) > 4000


@pytest.mark.slow
def test_the_bound_holds_in_a_long_sweep():
    assert sum(map(check_at_random, range(200, 4000))) > 80_000


def test_the_kernel_is_built():
    assert rounding.BUILT


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_kept_bits_are_those_of_numcodecs(dtype):
    import numcodecs

    values = np.random.default_rng(0).normal(size=5000).astype(dtype)
    for bits in (1, 7, 12, 22):
        codec, ours = numcodecs.BitRound(bits), values.copy()
        Rounder(Rounding(keepbits=bits), Validity.of(values.dtype, {}, None))(ours)
        assert np.array_equal(ours, codec.decode(codec.encode(values.copy())))


def test_rounded_values_take_no_more_than_with_zlib():
    waves = np.sin(np.arange(160_000) / 9) * 5 + np.random.default_rng(0).normal(size=160_000)
    values = waves.astype("f4")
    Rounder(Rounding(keepbits=9), Validity.of(values.dtype, {}, None))(values)
    chunks = [each.T.tobytes() for each in values.view("u1").reshape(16, -1, 4)]
    codec = Deflate(4).tuned(Sample(chunks, 4))
    assert sum(len(codec.encode(c)) for c in chunks) <= sum(
        len(zlib.compress(c, 4)) for c in chunks
    )


def test_attributes_of_another_type_protect_the_nearest_cell():
    attrs = {"missing_value": np.float64(1e20), "_FillValue": b"-999.9", "valid_max": 100.1}
    values = np.array([1e20, -999.9, 100.09, 100.1, 100.2], ">f4")
    expected = np.array([1e20, -999.9, 100.1, 100.1, 100.2], ">f4")
    rounder = Rounder(Rounding(step=8.0), Validity.of(values.dtype, attrs, None))
    rounder(values[::-1])
    assert values.tobytes() == expected.tobytes()


ABSOLUTE, SHARE = Limit("absolute", 0.01), Limit("share", 0.01)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *((each, {"/": ABSOLUTE}) for each in (0.01, "0.01", " .01\r\n", "1E-2", "\u00b10.01")),
        *((each, {"/": SHARE}) for each in ("1%", "1 %", "1\u00a0%", "\uff11\uff05", "'1%'")),
        *(
            (each, {"/t2m": ABSOLUTE, "/tp": SHARE})
            for each in (
                "t2m=0.01,tp=1%",
                "\ufefft2m = 0.01, tp = 1 %,",
                "t2m:0.01; /tp:1%",
                "t2m=0.01 tp=1%",
                ["t2m=0.01", "tp=1%"],
                {"t2m": np.float64(0.01), "tp": "1%"},
            )
        ),
        ("u,10v=0.01", {"/u": ABSOLUTE, "/10v": ABSOLUTE}),
        ("0.01,2t=1%", {"/": ABSOLUTE, "/2t": SHARE}),
        ("sea ice=1%,default=0.01", {"/": ABSOLUTE, "/sea ice": SHARE}),
        ({"*": "1%", "z": None}, {"/": SHARE, "/z": Limit("absolute", 0)}),
    ],
)
def test_limits_are_read_as_typed(given, expected):
    assert dict(Accuracy.parse(given, None).limits) == expected


@pytest.mark.parametrize(
    ("max_error", "keepbits", "cause"),
    [
        ("0,01", None, "decimal point"),
        ("t2m=0,01,tp=1%", None, "decimal point"),
        ("0,5%", None, "decimal point"),
        ("0.01K", None, "no plain number"),
        ("t2m=", None, "no plain number"),
        ("t2m", None, "no plain number"),
        ("t2m,0.01", None, "has no value"),
        (float("nan"), None, "no plain number"),
        (-1, None, "negative"),
        (True, None, "no number"),
        ("", None, "empty"),
        ("100%", None, "less than 100%"),
        ("a=1,a=2", None, "two limits"),
        (0.1, 12, "two limits"),
        (None, 0, "count of bits"),
        (None, "7.5", "count of bits"),
        (None, "99%", "no plain number"),
    ],
)
def test_a_limit_in_doubt_is_refused(max_error, keepbits, cause):
    with pytest.raises(cw.errors.OptionError, match=cause):
        Accuracy.parse(max_error, keepbits)
