"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class as its module loads, which would be a
tenth of a small job's time. These classes share five, and compile `__init__` when it is first used.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(template: type[T]) -> type[T]:
    """As `dataclass(frozen=True, slots=True)`, for a class with no keyword-only field."""
    template.__doc__ = template.__doc__ or template.__name__  # Or one is made from a signature.
    cls: Any = dataclass(init=False, repr=False, eq=False, slots=True)(template)
    compared = [each.name for each in fields(cls) if each.compare]
    key, hashed = attrgetter("__class__", *compared), attrgetter(*compared or ["__doc__"])

    def first_init(self: Any, /, *values: Any, **named: Any) -> None:
        cls.__init__ = _compile_init(cls)
        cls.__init__(self, *values, **named)

    def equals(self: Any, other: object) -> Any:
        return key(self) == key(other) if other.__class__ is self.__class__ else NotImplemented

    methods = {"__init__": first_init, "__eq__": equals, "__hash__": lambda s: hash(hashed(s))}
    for name, method in (methods | _SHARED).items():
        if name not in vars(template):
            setattr(cls, name, method)
    return cls  # type: ignore[no-any-return]


def _compile_init(cls: Any) -> Callable[..., None]:
    scope: dict[str, Any] = {"_MISSING": MISSING}
    parameters, lines = ["self"], []
    for each in (each for each in fields(cls) if each.init):
        name = value = each.name
        scope[f"_set_{name}"], scope[f"_field_{name}"] = getattr(cls, name).__set__, each
        if each.default_factory is not MISSING:
            value = f"_field_{name}.default_factory() if {name} is _MISSING else {name}"
        required = each.default is each.default_factory is MISSING
        parameters.append(name if required else f"{name}=_field_{name}.default")
        lines.append(f"_set_{name}(self, {value})")
    lines.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(lines)}", scope)
    init: Callable[..., None] = scope["__init__"]
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    return init


def _refuse(self: Any, name: str, *_: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _get_state(self: Any) -> list[Any]:
    return [getattr(self, each.name) for each in fields(self)]


def _set_state(self: Any, state: list[Any]) -> None:
    for each, value in zip(fields(self), state, strict=False):
        object.__setattr__(self, each.name, value)


_SHARED = {
    "__setattr__": _refuse,
    "__delattr__": _refuse,
    "__repr__": _repr,
    "__getstate__": _get_state,
    "__setstate__": _set_state,
}
