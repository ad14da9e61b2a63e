"""`frozen` gives what the standard library's frozen dataclass does."""

import copy
import itertools
import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace

import pytest

from chunkwright.model.frozen import frozen
from chunkwright.model.grid import Box


def define(decorator):
    @decorator
    class Sample:
        size: float
        name: str = "a"
        notes: list = field(default_factory=list, compare=False)
        secret: int = field(default=0, repr=False)
        double: float = field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "double", 2 * self.size)

    return Sample


@pytest.fixture
def kinds():
    return define(frozen), define(dataclass(frozen=True, slots=True))


def test_instances_behave_as_those_of_a_dataclass(kinds):
    calls = [(1,), (1.0, "a", [3]), (1, "b"), (1, "a", [], 7), (2,)]
    ours, theirs = ([kind(*values) for values in calls] for kind in kinds)
    for one, other in zip(ours, theirs, strict=True):
        assert (repr(one), asdict(one)) == (repr(other), asdict(other))
        assert repr(replace(one, size=5)) == repr(replace(other, size=5))
        assert one.__getstate__() == other.__getstate__()
        assert one != other and not hasattr(one, "__dict__")
    for a, b in itertools.product(range(len(calls)), repeat=2):
        assert (ours[a] == ours[b]) == (theirs[a] == theirs[b]) == (ours[a] in {ours[b]})
    assert ours[0].notes is not kinds[0](size=1).notes


def test_misuse_is_refused_as_by_a_dataclass(kinds):
    for kind in kinds:
        with pytest.raises(TypeError, match=r"Sample.__init__\(\) missing .* 'size'"):
            kind()
        with pytest.raises(TypeError, match="double"):
            kind(1, double=2)
        with pytest.raises(FrozenInstanceError):
            kind(1).size = 2
        with pytest.raises(FrozenInstanceError):
            del kind(1).size


def test_classes_without_fields_differ_from_each_other():
    first, second = (frozen(type(name, (), {})) for name in "AB")
    assert len({first(), first(), second()}) == 2


def test_copies_are_equal():
    box = Box((0, 1), (2, 3))
    assert pickle.loads(pickle.dumps(box)) == copy.deepcopy(box) == box
