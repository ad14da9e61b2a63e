"""Items to pack, and a way to compare them with what comes back."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

DTYPES = ["?", "i1", "u2", ">i4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


def samples(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "x": random.random(8, np.float32),
            "audio": random.random(random.integers(0, 40), np.float32),
            "label": row,
            "text": f"rów {row}",
        }
        for row in range(count)
    ]


def plain(value):
    """Python's own types, in which NaN equals NaN."""
    if isinstance(value, dict):
        return [(name, plain(each)) for name, each in value.items()]
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return repr(value) if isinstance(value, float | complex) else value


def assert_same_item(found, wanted):
    assert plain(found) == plain(wanted)
    for name in wanted if isinstance(wanted, dict) else range(len(wanted)):
        if isinstance(wanted[name], np.ndarray):
            assert found[name].shape == wanted[name].shape
            assert found[name].dtype == wanted[name].dtype.newbyteorder("=")


@st.composite
def cell_strategies(draw, padded):
    """The cells of one column. The padded layout holds no trailing NUL and no lone surrogate."""
    text = st.text(st.characters(codec="utf-8") if padded else st.characters(), max_size=5)
    text, binary = st.one_of(text, text.map(lambda each: each + "\0")), st.binary(max_size=5)
    if padded:
        text = text.map(lambda each: each.rstrip("\0"))
        binary = binary.map(lambda each: each.rstrip(b"\0"))
    whole = st.integers(-(2**63), 2**63 - 1)
    leaf = draw(st.sampled_from([text, binary, whole, st.floats(), st.booleans()]))
    forms = ["scalar", "list", "pairs", "array", "array"]
    form = draw(st.sampled_from(forms if padded else [*forms, "uneven", "uneven"]))
    if form == "uneven":
        cells = st.none() | leaf
        for _ in range(draw(st.integers(0, 3))):
            cells = (
                st.lists(cells, max_size=3) | st.lists(cells, min_size=1, max_size=2) | st.none()
            )
        return cells
    if form == "scalar":
        return leaf
    if form != "array":
        return st.lists(
            leaf if form == "list" else st.lists(leaf, min_size=2, max_size=2), max_size=3
        )
    axes = draw(st.lists(st.sampled_from([None, None, 0, 1, 3]), max_size=3))
    shapes = st.tuples(*[st.integers(0, 3) if n is None else st.just(n) for n in axes])
    return arrays.arrays(draw(st.sampled_from(DTYPES)), shapes)


@st.composite
def item_lists(draw, *, padded):
    names = st.sampled_from(["a", "a__shape", "length", "é ü", "%41", "values"])
    if not padded:
        names |= st.sampled_from(["", ".", "..", "a/b", "a%2Fb", "/", "a\0", "\ud800"])
    columns = draw(st.dictionaries(names, cell_strategies(padded), min_size=1, max_size=3))
    item = st.fixed_dictionaries(columns).map(lambda each: {name: each[name] for name in columns})
    return draw(st.lists(item if draw(st.booleans()) else st.tuples(*columns.values()), max_size=7))
