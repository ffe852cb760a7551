"""Settings are frozen dataclasses, and their annotations are the one statement of what each key may hold.

The same check serves a constructor's arguments, a TOML table and the values of `--set`.
"""

import contextlib
import dataclasses
import difflib
import functools
import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from fastfusion.errors import InputError

T = TypeVar("T")
_type_hints = functools.cache(get_type_hints)


class Rule(NamedTuple):
    """A condition on a value, for use in `Annotated`."""

    wording: str
    holds: Callable[[Any], bool]


def between(low: float, high: float = math.inf) -> Rule:
    return Rule(f"from {low:,} to {high:,}" if high < math.inf else f"at least {low}", lambda x: low <= x <= high)


NOT_EMPTY = Rule("not empty", bool)
Count = Annotated[int, between(1)]
Natural = Annotated[int, between(0)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, between(0)]
Fraction = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]
Probability = Annotated[float, between(0, 1)]
Widths = Annotated[tuple[Count, ...], NOT_EMPTY]

# TOML has no null.
NONE = "none"
_WORDING = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: f'"{NONE}"'}


class Typed(str):
    """A value as typed on the command line: the key's annotation decides how it is read."""


class Idle(NamedTuple):
    """A key that has no effect `when` the keys `switches` beside it are as they are now."""

    key: str
    when: str
    switches: tuple[str, ...] = ()
    neutral: Any = None  # the value that says what happens instead, if that is not the default


class Settings:
    """A base for frozen dataclasses. Their constructors raise InputError for a value that misses its annotation."""

    def __post_init__(self) -> None:
        for name, hint in _hints(type(self)).items():
            object.__setattr__(self, name, checked(name, getattr(self, name), hint))

    @classmethod
    def field_types(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        """The annotations of the fields that depend on a choice in `table`."""
        return {}

    def idle_keys(self) -> Iterator[Idle]:
        """The keys that a recipe must leave alone, since its other settings keep them from taking effect."""
        return iter(())


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`. Raises InputError."""
    try:
        return _read(hint, value)
    except (ValueError, OverflowError):
        shown = json.dumps(value, ensure_ascii=False, default=str)
        raise InputError(f"'{name}' must be {_describe(hint)}, not {shown}") from None


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """For a function's argument, which is used as it is."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_range(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """For a function's argument, which is used as it is."""
    rule = between(low, high)
    if not isinstance(value, int if whole else int | float) or not rule.holds(value) or math.isinf(value):
        raise InputError(f"{name} must be {_WORDING[int if whole else float]} that is {rule.wording}, not {value!r}")


def build(kind: type[T], table: Mapping[str, Any], prefix: str = "", **field_types: Any) -> T:
    """Makes the dataclass `kind` from `table`. `field_types` replaces the annotations of the fields that it names."""
    field_types |= kind.field_types(table) if issubclass(kind, Settings) else {}
    hints, values = _hints(kind) | field_types, {}
    inner_tables: dict[str, Any] = {name: {} for name, hint in field_types.items() if dataclasses.is_dataclass(hint)}
    for key, value in (inner_tables | dict(table)).items():
        if key not in hints:
            raise InputError(f"unknown key '{prefix}{key}'; {_suggest(key, prefix, hints)}")
        nested = dataclasses.is_dataclass(hints[key]) and isinstance(value, Mapping)
        values[key] = (
            build(hints[key], value, f"{prefix}{key}.") if nested else checked(prefix + key, value, hints[key])
        )
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:  # a key without a default, or a rule about several keys
        raise InputError(f"in [{prefix[:-1]}], {error}" if prefix else str(error)) from None


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Nested tables from texts such as `optimizer.lr=0.05`."""
    table: dict[str, Any] = {}
    for override in overrides:
        dotted, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not dotted:
            raise InputError(f"'{override}' is not of the form key=value")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        value: Any = Typed(text[1:-1] if quoted else text)
        for key in reversed(dotted.split(".")):
            value = {key: value}
        table = merge(table, value)
    return table


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def flatten(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Every value of a nested dataclass or table, under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in (settings if isinstance(settings, Mapping) else dataclasses.asdict(settings)).items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def first_difference(earlier: Any, now: Any, ignore: Collection[str] = ()) -> str | None:
    """Such as "seed = 0, not 1"."""
    before = flatten(earlier)
    for key, value in flatten(now).items():
        if key not in ignore and before.get(key) != value:
            return f"{key} = {toml_value(before.get(key))}, not {toml_value(value)}"
    return None


def to_toml(settings: Any) -> str:
    """Writes every key, defaults included, so that the text keeps its meaning if a default changes."""
    tables: dict[str, list[str]] = {"": []}
    for dotted, value in flatten(settings).items():
        table, _, key = dotted.rpartition(".")
        tables.setdefault(table, [f"[{table}]"]).append(f"{key} = {toml_value(value)}")
    return "\n\n".join("\n".join(lines) for lines in tables.values()) + "\n"


def toml_value(value: Any) -> str:
    # JSON spells scalars and arrays as TOML does, but for one control character.
    return json.dumps(NONE if value is None else value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _hints(kind: Any) -> dict[str, Any]:
    hints = _type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _suggest(key: str, prefix: str, hints: Mapping[str, Any]) -> str:
    spellings = {name: name for name in hints}
    for section, hint in hints.items():
        if dataclasses.is_dataclass(hint):
            spellings = {field.name: f"{section}.{field.name}" for field in dataclasses.fields(hint)} | spellings
    if close := difflib.get_close_matches(key.lower(), spellings, n=1, cutoff=0.7):
        return f"did you mean '{prefix}{spellings[close[0]]}'?"
    return f"the keys here are {', '.join(hints)}" if hints else "this table has none"


def _read(hint: Any, value: Any) -> Any:
    """Returns `value` as the type `hint`, or raises ValueError."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = _read(arguments[0], value)
        if all(rule.holds(value) for rule in arguments[1:]):
            return value
    elif origin in (Union, UnionType):
        for member in sorted(arguments, key=lambda member: member is str):  # any word is text, so that comes last
            with contextlib.suppress(ValueError):
                return _read(member, value)
    elif origin is tuple:
        items = _split_list(value) if isinstance(value, Typed) else value
        if isinstance(items, Collection) and not isinstance(items, str | Mapping):
            kinds = [arguments[0]] * len(items) if arguments[-1] is Ellipsis else arguments
            return tuple(_read(kind, item) for kind, item in zip(kinds, items, strict=True))
    elif origin is Literal or hint in (bool, NoneType):
        for choice in arguments or ((True, False) if hint is bool else (None,)):
            if str(choice).lower() == str(value).lower():
                return choice
    elif hint in (int, float):
        if isinstance(value, Real | Typed) and not isinstance(value, bool):
            number = hint(value)
            if math.isfinite(number) if hint is float else abs(number) < 2**63 and float(number) == float(value):
                return number
    elif hint is str:
        if isinstance(value, str | os.PathLike) or type(value) is int:  # subjects are often numbers
            return str(value)
    elif hint is Any or isinstance(value, origin or hint):
        return value
    raise ValueError


def _split_list(text: str) -> list[Typed]:
    inner = text.strip("[]() ")
    return [Typed(item.strip().strip("'\"")) for item in inner.removesuffix(",").split(",")] if inner else []


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return f"{_describe(arguments[0])} that is {' and '.join(rule.wording for rule in arguments[1:])}"
    if origin is Literal:
        return "one of " + ", ".join(map(toml_value, arguments))
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(map(_describe, arguments)))
    if origin is tuple:
        length = "" if arguments[-1] is Ellipsis else f" of {len(arguments)} items"
        return f"a list{length} (each {_describe(arguments[0])})"
    return _WORDING.get(hint, "a table of keys")
