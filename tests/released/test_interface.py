"""A program written against a release keeps working: its names, arguments and flags stay."""

import json

import pytest
from support import released

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """The ways in which a call that fits the parameters `old` would not fit `new`."""
    before, now = (
        [n for n, (kind, _) in each.items() if kind in POSITIONAL] for each in (old, new)
    )
    if now[: len(before)] != before:
        yield f"takes {now} by position, not {before}"
    for name, (kind, default) in old.items():
        if kind in VARIADIC:
            if kind not in (each for each, _ in new.values()):
                yield f"lost *{name}"
        elif name not in new or new[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"lost {name}"
        elif default is not None and new[name][1] != default:
            yield f"has {name}={new[name][1]}, not {default}"
    for name in new.keys() - old.keys():
        if new[name][1] is None and new[name][0] not in VARIADIC:
            yield f"now needs {name}"


def test_released_names_arguments_and_flags_stay(tmp_path):
    today, faults = released.interface(tmp_path), []
    for name, was in json.loads((released.FROZEN / "interface.json").read_text()).items():
        if name not in today:
            faults.append(f"{name} is gone")
        elif isinstance(was, dict):
            faults += [f"{name} {fault}" for fault in breaks(was, today[name] or {})]
        elif was is not None:
            faults += [f"{name} lost {each}" for each in was if each not in today[name]]
    assert not faults


@pytest.mark.parametrize(
    "new",
    [
        {},
        {"b": ["POSITIONAL_OR_KEYWORD", "1"]},
        {"a": ["KEYWORD_ONLY", "1"]},
        {"a": ["POSITIONAL_OR_KEYWORD", "2"]},
        {"a": ["POSITIONAL_OR_KEYWORD", "1"], "b": ["KEYWORD_ONLY", None]},
    ],
)
def test_a_changed_signature_is_noticed(new):
    assert list(breaks({"a": ["POSITIONAL_OR_KEYWORD", "1"]}, new))
