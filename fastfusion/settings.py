"""Turns TOML tables and `--set` values into frozen dataclasses, checked against their annotations, and back."""

import dataclasses
import difflib
import json
import math
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from fastfusion.errors import InputError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    wording: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("at least 1", lambda x: x >= 1)]
Natural = Annotated[int, Range("at least 0", lambda x: x >= 0)]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, Range("at least 0 and below 1", lambda x: 0 <= x < 1)]
Probability = Annotated[float, Range("between 0 and 1", lambda x: 0 <= x <= 1)]

# TOML has no null.
NONE = "none"
_WORDING = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Typed(str):
    """A value as typed on the command line: the key's annotation decides how it is read."""


def build(kind: type[T], table: Mapping[str, Any], prefix: str = "", **field_types: type) -> T:
    """Makes the dataclass `kind` from `table`. `field_types` replaces the annotations of the fields that it names."""
    hints = get_type_hints(kind, include_extras=True) | field_types
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for key in table:
        if key not in names:
            raise InputError(f"unknown key '{prefix}{key}'; {_suggest(key, prefix, {n: hints[n] for n in names})}")
    given: dict[str, Any] = {name: {} for name in field_types} | dict(table)
    return kind(**{key: _convert(hints[key], value, prefix + key) for key, value in given.items()})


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
    """Every value of a nested dataclass, under its dotted key."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            flat |= flatten(value, f"{prefix}{field.name}.")
        else:
            flat[prefix + field.name] = value
    return flat


def require_equal(earlier: Any, now: Any, prefix: str = "", ignore: Collection[str] = ()) -> None:
    """Raises InputError for the first key whose values differ."""
    before = flatten(earlier, prefix)
    for key, value in flatten(now, prefix).items():
        if key not in ignore and before.get(key) != value:
            raise InputError(f"was started with {key} = {toml_value(before.get(key))}, not {toml_value(value)}")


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


def _suggest(key: str, prefix: str, hints: Mapping[str, Any]) -> str:
    spellings = {name: name for name in hints}
    for section, hint in hints.items():
        if dataclasses.is_dataclass(hint):
            spellings = {field.name: f"{section}.{field.name}" for field in dataclasses.fields(hint)} | spellings
    if close := difflib.get_close_matches(key.lower(), spellings, n=1, cutoff=0.7):
        return f"did you mean '{prefix}{spellings[close[0]]}'?"
    return f"the keys here are {', '.join(hints)}"


def _convert(hint: Any, value: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return build(hint, value, f"{key}.")
    try:
        return _read(hint, value)
    except (ValueError, OverflowError):
        shown = json.dumps(value, ensure_ascii=False, default=str)
        raise InputError(f"'{key}' must be {_describe(hint)}, not {shown}") from None


def _read(hint: Any, value: Any) -> Any:
    """Returns `value` as the type `hint`, or raises ValueError."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        number = _read(arguments[0], value)
        if arguments[1].holds(number):
            return number
    elif origin is Literal:
        for choice in arguments:
            if str(choice).lower() == str(value).lower():
                return choice
    elif origin in (Union, types.UnionType):
        # `str` takes anything, so it comes last.
        for member in sorted(arguments, key=lambda member: member is str):
            try:
                return _read(member, value)
            except ValueError:
                continue
    elif origin is tuple:
        items = _split_list(value) if isinstance(value, Typed) else value
        if isinstance(items, list | tuple):
            kinds = [arguments[0]] * len(items) if arguments[-1] is Ellipsis else arguments
            return tuple(_read(kind, item) for kind, item in zip(kinds, items, strict=True))
    elif hint is types.NoneType:
        if value is None or str(value).lower() == NONE:
            return None
    elif hint is bool:
        if isinstance(value, bool | Typed) and str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
    elif hint is int:
        if (type(value) is int or isinstance(value, Typed)) and abs(int(value)) < 2**63:
            return int(value)
    elif hint is float:
        if (type(value) in (int, float) or isinstance(value, Typed)) and math.isfinite(float(value)):
            return float(value)
    elif hint is str and (isinstance(value, str) or type(value) is int):  # subjects are often numbers
        return str(value)
    raise ValueError


def _split_list(text: str) -> list[Typed]:
    inner = text.strip("[]() ")
    return [Typed(item.strip().strip("'\"")) for item in inner.removesuffix(",").split(",")] if inner else []


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return f"{_describe(arguments[0])} that is {arguments[1].wording}"
    if origin is Literal:
        return "one of " + ", ".join(map(toml_value, arguments))
    if origin in (Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is tuple:
        length = "" if arguments[-1] is Ellipsis else f" of {len(arguments)} items"
        return f"a list{length}, each item {_describe(arguments[0])}"
    return f'"{NONE}"' if hint is types.NoneType else _WORDING.get(hint, "a table of keys")
