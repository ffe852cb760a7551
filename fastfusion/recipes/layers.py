"""A recipe's layers: the files that it extends, its own file, and the values of `--set`. Later ones win."""

import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastfusion.errors import InputError
from fastfusion.files import blaming
from fastfusion.settings import parse_overrides

SHIPPED = Path(__file__).parent
MAX_BYTES = 1 << 20
_BESIDE_A_RUNS_RECIPE = ("model.safetensors", "split.json")

Layer = dict[str, Any]


class Recorded(Layer):
    """Settings that a run already has. Earlier releases recorded some that had no effect, and those are no error."""


def shipped_recipes() -> dict[str, str]:
    """Each shipped recipe's name and description."""
    return {path.stem: _read_toml(path)["description"] for path in sorted(SHIPPED.glob("*.toml"), key=lambda p: p.stem)}


def read_layers(source: str | Path, overrides: Iterable[str]) -> list[Layer]:
    path = _locate(str(source), Path())
    try:
        changes = parse_overrides(overrides)
    except InputError as error:
        raise InputError(f"--set {error}") from None
    return [*_read_with_parents(path), changes]


def _locate(source: str, folder: Path) -> Path:
    names = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    if source in names:
        return SHIPPED / f"{source}.toml"
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a recipe file")
    close = difflib.get_close_matches(source.lower(), names, n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close else f"the shipped recipes are {', '.join(names)}"
    raise InputError(f"{path}: no such recipe or file; {hint}")


def _read_with_parents(path: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
    if path.resolve() in children:
        raise InputError(f"{path}: extends itself")
    table = _read_toml(path)
    if "extends" not in table:
        of_a_run = path.name == "recipe.toml" and any(path.with_name(name).exists() for name in _BESIDE_A_RUNS_RECIPE)
        return [Recorded(table) if of_a_run else table]
    try:
        parent = _locate(str(table.pop("extends")), path.parent)
    except InputError as error:
        raise InputError(f"{path}: extends {error}") from None
    return [*_read_with_parents(parent, (*children, path.resolve())), table]


def _read_toml(path: Path) -> Layer:
    with blaming(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is larger than 1 MiB, so it is no recipe")
        content = path.read_bytes()
    with (
        blaming(path, UnicodeDecodeError, what="is not UTF-8 text; save it as UTF-8"),
        blaming(path, tomllib.TOMLDecodeError, what="is not valid TOML"),
    ):
        table = tomllib.loads(content.decode("utf-8-sig"))
    if not table:
        raise InputError(f"{path}: is empty")
    return table
