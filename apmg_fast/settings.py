"""Declare a setting once, as a dataclass field, and check values for it from any source."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

_MAX_ITEMS = 32


def setting(
    default: Any, help: str, *, choices: tuple[str, ...] = (), low: float | None = None, high: float | None = None
) -> Any:
    """A field whose type is that of `default`. `low` and `high` are inclusive."""
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices, "low": low, "high": high})


def _checked(field: dataclasses.Field[Any], value: Any, like: Any) -> Any:
    name, rules = field.name, field.metadata
    if isinstance(like, tuple):
        if not isinstance(value, list | tuple) or not value:
            raise ValueError(f"{name} must be a list such as {list(like)}, got {value!r}")
        if len(value) > _MAX_ITEMS:
            raise ValueError(f"{name} may have {_MAX_ITEMS} entries, got {len(value):,}")
        return tuple(_checked(field, item, like[0]) for item in value)
    if type(like) is float and type(value) is int:
        value = float(value)
    if type(value) is not type(like) or (type(value) is float and not math.isfinite(value)):
        kind = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[type(like)]
        raise ValueError(f"{name} must be {kind}, got {value!r}")
    if rules["choices"] and value not in rules["choices"]:
        raise ValueError(f"{name} must be one of {', '.join(rules['choices'])}; got {value!r}")
    if rules["low"] is not None and value < rules["low"]:
        raise ValueError(f"{name} must be at least {rules['low']}, got {value}")
    if rules["high"] is not None and value > rules["high"]:
        raise ValueError(f"{name} must be at most {rules['high']}, got {value}")
    return value


def require_known(names: Iterable[str], known: Iterable[str], owner: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            raise ValueError(f"{owner} has no setting {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of `setting` fields, checked when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name), field.default))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """This group from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in cls.names() if name in values})

    def values(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
