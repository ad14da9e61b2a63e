"""Size-and-ratio plans, against the recorded answers of dynamic-chunks and against brute force."""

import copy
import itertools
import json
import math
import random
import re
import warnings
from fractions import Fraction
from pathlib import Path

import pytest

import chunkwright as cw
from chunkwright.errors import ChunkwrightWarning, OptionError

DATA = Path(__file__).parents[1] / "data" / "planner"
CASES = [case for path in sorted(DATA.glob("*.json")) for case in json.loads(path.read_text())]
# Where the reference gives up, "auto" gives one chunk.
ONE_CHUNK = {
    "upstream/unsolvable": {"x": 10, "y": 10, "z": 10},
    "edge/smaller-than-target": {"x": 10, "y": 10},
    "edge/zero-length": {"x": 1, "y": 10},
}


def planned(case, method):
    schema = cw.Schema(case["dims"], case["variables"], coords=case["coords"])
    ratio = copy.deepcopy(case["ratios"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = cw.plan(
            schema,
            size=case["target_size"],
            ratio=ratio,
            tolerance=case["tolerance"],
            method=method,
            **case["options"],
        )
    assert ratio == case["ratios"]
    return plan, caught


def cube(**lengths):
    return cw.Schema(lengths, {"data": (tuple(lengths), "f4")})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize(("method", "key"), [("divisors", "even_divisor"), ("iterative",) * 2])
def test_each_method_gives_the_recorded_answer(case, method, key):
    answer = case[key]
    if "error" in answer:
        kind = cw.NoMatchingChunks if answer["error"] == "NoMatchingChunks" else OptionError
        with pytest.raises(kind):
            planned(case, method)
        return
    plan, caught = planned(case, method)
    assert plan.chunks in answer.get("tied", [answer["chunks"]])
    assert plan.method == method
    assert len(caught) == len(answer["warnings"])


@pytest.mark.parametrize(
    "case", [case for case in CASES if "pangeo_forge" in case], ids=lambda case: case["name"]
)
def test_auto_falls_back_as_pangeo_forge_does_and_says_so(case):
    answer = case["pangeo_forge_fallback"]
    if case["name"] in ONE_CHUNK:
        plan, _ = planned(case, "auto")
        assert plan.chunks == ONE_CHUNK[case["name"]]
    elif "error" in answer:
        with pytest.raises(ValueError):
            planned(case, "auto")
    else:
        plan, _ = planned(case, "auto")
        assert plan.chunks in case["even_divisor"].get("tied", [answer["chunks"]])
        assert plan.method == ("iterative" if "error" in case["even_divisor"] else "divisors")
        assert f"{plan.method} method" in str(plan)


def random_problem(rng):
    names = "abcd"[: rng.randint(1, 4)]
    dims = {name: rng.choice([1, 7, 12, 16, 30, 36, 60, 97, 120]) for name in names}
    variables = {
        f"v{n}": (tuple(rng.choices(names, k=rng.randint(1, 4))), rng.choice(["i1", "f4", "f8"]))
        for n in range(rng.randint(1, 3))
    }
    used = {dim for on, _ in variables.values() for dim in on}
    schema = cw.Schema({name: n for name, n in dims.items() if name in used}, variables)
    ratio = {name: rng.choice([-1, 1, 1, 2, 3, 10, 200]) for name in schema.dims}
    size = max(int(nbytes(schema, schema.dims) ** rng.uniform(0.3, 1)), 1)
    return schema, ratio, size, rng.choice([0.02, 0.2, 0.5, 0.9])


def nbytes(schema, chunks):
    return max(
        dtype.itemsize * math.prod(chunks[dim] for dim in dims)
        for dims, dtype in schema.variables.values()
    )


def every_divisor_answer(schema, ratio, size, tolerance):
    """The first of the best, in exact arithmetic."""
    cut = [dim for dim in schema.dims if ratio[dim] != -1]
    options = [
        [c for c in range(n, 0, -1) if n % c == 0] if dim in cut else [n]
        for dim, n in schema.dims.items()
    ]
    shapes = [dict(zip(schema.dims, each, strict=True)) for each in itertools.product(*options)]

    def likeness(chunks):
        counts = {dim: schema.dims[dim] // chunks[dim] for dim in cut}
        along = sum(count * ratio[dim] for dim, count in counts.items())
        return Fraction(along**2, sum(count**2 for count in counts.values()) or 1)

    near = [each for each in shapes if abs(nbytes(schema, each) - size) < tolerance * size]
    return max(near, key=likeness, default=None)


def every_scale_answer(schema, ratio, size, tolerance):
    def scaled(scale):
        return {
            dim: n if ratio[dim] == -1 else max(1, round(n / ratio[dim] / scale))
            for dim, n in schema.dims.items()
        }

    shapes = map(scaled, range(1, max(scaled(1).values()) + 1))
    best = min(shapes, key=lambda chunks: abs(nbytes(schema, chunks) - size))
    fits = size * (1 - tolerance) <= nbytes(schema, best) <= size * (1 + tolerance)
    return best if fits else None


@pytest.mark.parametrize(
    ("method", "oracle"), [("divisors", every_divisor_answer), ("iterative", every_scale_answer)]
)
@pytest.mark.parametrize("few", [0, 10**9])
def test_the_search_finds_what_trying_everything_finds(method, oracle, few, monkeypatch):
    monkeypatch.setattr("chunkwright.planning.ratio._FEW", few)
    rng = random.Random(few)
    for _ in range(100):
        schema, ratio, size, tolerance = problem = random_problem(rng)
        try:
            found = cw.plan(
                schema, size=size, ratio=ratio, tolerance=tolerance, method=method
            ).chunks
        except cw.NoMatchingChunks:
            found = None
        assert found == oracle(*problem), problem


@pytest.mark.parametrize("method", ["divisors", "iterative", "auto"])
def test_the_tolerance_that_a_refusal_names_is_enough(method):
    rng, refused = random.Random(2), 0
    for _ in range(40):
        schema, ratio, size, _ = random_problem(rng)
        options = {"size": size, "ratio": ratio, "method": method}
        try:
            cw.plan(schema, tolerance=0.01, **options)
        except cw.NoMatchingChunks as error:
            refused += 1
            tolerance = float(re.search(r"tolerance=(\S+) admits", str(error))[1])
            chunks = cw.plan(schema, tolerance=tolerance, **options).chunks
            assert abs(nbytes(schema, chunks) - size) <= tolerance * size
    assert refused > 12


def test_a_refusal_names_the_shapes_on_both_sides():
    with pytest.raises(ValueError, match=r"x=25 \(100 B\).*0\.29 admits; x=50 \(200 B\)"):
        cw.plan(cube(x=100), size=140, ratio={"x": 1}, method="divisors")


def test_six_dimensions_with_too_many_shapes_to_try_have_their_exact_answer():
    schema = cube(**dict.fromkeys("abcdef", 720720))
    ratio = dict(zip("abcdef", [1, 2, 3, 4, 6, 12], strict=True))
    chunks = {dim: 60 // each for dim, each in ratio.items()}
    size = nbytes(schema, chunks)
    assert cw.plan(schema, size=size, ratio=ratio, method="divisors").chunks == chunks


def test_a_search_that_runs_out_of_patience_still_answers(monkeypatch):
    monkeypatch.setattr("chunkwright.planning.ratio._PATIENCE", 100)
    schema = cube(**dict.fromkeys("abcdef", 55440))
    ratio = dict(zip("abcdef", [3, 1000, 1, 1, 1, 1], strict=True))
    with pytest.warns(ChunkwrightWarning, match="too many divisors"):
        chunks = cw.plan(schema, size="1MB", ratio=ratio, method="divisors").chunks
    assert abs(nbytes(schema, chunks) - 1e6) < 2e5
    assert not any(55440 % length for length in chunks.values())


def test_an_empty_dimension_takes_as_many_records_as_fit():
    ratio = {"time": 1, "lat": 1, "lon": 1}
    plan = cw.plan(cube(time=0, lat=100, lon=100), size="1MB", ratio=ratio)
    assert plan.chunks == {"time": 25, "lat": 100, "lon": 100}
    plan = cw.plan(cube(time=0, lat=1000, lon=1000), size="1MB", ratio=ratio)
    assert plan.chunks == {"time": 1, "lat": 500, "lon": 500}


@pytest.mark.parametrize("ratio", [{0: 1, -1: 4}, "x=1, y=4", "1x4", "1:4", (1, 4)])
def test_a_ratio_may_go_by_axis(ratio):
    assert cw.plan(cube(x=64, y=64), size=4096, ratio=ratio).chunks == {"x": 64, "y": 16}


def test_dimensions_left_out_are_named_in_a_warning():
    with pytest.warns(ChunkwrightWarning, match="stay whole: 'y'"):
        assert cw.plan(cube(x=64, y=64), size=4096, ratio={"x": 1}).chunks == {"x": 16, "y": 64}
