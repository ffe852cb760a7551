"""Which source files a measurement depends on, and a hash of them, so that a row knows when it is stale.

The files are found by following imports. A package's `__init__.py` imports all of its modules, so it is followed only
for the names that the importing file uses: a change to CSA's kernels leaves attention's rows as they are.
"""

import ast
import hashlib
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from fastfusion.bench.harness.results import ROOT, Row

# Nearly everything imports these, and none can change a result or a time.
_BYSTANDERS = {f"fastfusion/{name}.py" for name in ("errors", "files", "profiling", "settings")}
_BYSTANDERS |= {f"fastfusion/bench/harness/{name}.py" for name in ("results", "turns")}
_EXTENSION = "fastfusion.data._native"
_CPU_KERNELS, _THEIR_LOADER = "csrc/ops", "fastfusion/ops/cpu/_native.py"
_LAUNCHER = re.compile(r"([a-z_.]+):(\w+)")  # as operators name theirs, under fastfusion.kernels


@cache
def _file(module: str) -> Path | None:
    if module.partition(".")[0] not in ("fastfusion", "tests"):  # once installed, other packages lie beside ours
        return None
    stem = ROOT.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@cache
def _nodes(path: Path) -> list[ast.AST]:
    return list(ast.walk(ast.parse(path.read_bytes())))


@cache
def _imports(path: Path) -> dict[str, str]:
    """The dotted name behind each name that the file imports."""
    return {
        alias.asname or alias.name: f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in _nodes(path)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }


@cache
def _defined(path: Path) -> set[str]:
    assigned = {node.id for node in _nodes(path) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned | {node.name for node in _nodes(path) if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def _cpp(folder: str = "csrc") -> set[Path]:
    return {path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp", ".cu")}


def _resolve(name: str, attributes: Iterable[str] = ()) -> Iterator[Path]:
    """The file that defines `name`. For a package, the files that define those of its `attributes` that exist."""
    parent, _, last = name.rpartition(".")
    if name == _EXTENSION:
        yield from (path for path in _cpp() if not path.is_relative_to(ROOT / _CPU_KERNELS))
    elif (path := _file(name)) and path.name != "__init__.py":
        yield path
    elif path:
        for attribute in attributes:
            yield from _resolve(f"{name}.{attribute}", attributes)
    elif parent and (path := _file(parent)):
        if path.name != "__init__.py" or last in _defined(path):
            yield path
        elif last in _imports(path):
            yield from _resolve(_imports(path)[last], attributes)


@cache
def _needs(path: Path) -> set[Path]:
    if path.suffix != ".py":
        return set()
    attributes = {node.attr for node in _nodes(path) if isinstance(node, ast.Attribute)}
    texts = (node.value for node in _nodes(path) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    launchers = [match.expand(r"fastfusion.kernels.\1.\2") for match in map(_LAUNCHER.fullmatch, texts) if match]
    native = _cpp(_CPU_KERNELS) if path == ROOT / _THEIR_LOADER else set()
    return native | {file for name in (*_imports(path).values(), *launchers) for file in _resolve(name, attributes)}


def files(covers: str) -> list[str]:
    """The files behind some dotted names of modules or functions, and all that these import."""
    found, waiting = set(), [path for name in covers.split() for path in _resolve(name)]
    while waiting:
        path = waiting.pop()
        if (name := path.relative_to(ROOT).as_posix()) not in found and name not in _BYSTANDERS:
            found.add(name)
            waiting += _needs(path)
    return sorted(found)


@cache
def _code(path: Path) -> str:
    """Without Python's comments, docstrings and blank lines. A dump of the syntax tree would differ between Pythons."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".py":
        return text
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    for node in _nodes(path):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            for number in range(node.lineno - 1, node.end_lineno or node.lineno):
                lines[number] = ""
    return "\n".join(filter(None, map(str.rstrip, lines)))


@cache
def digest(covers: str) -> str:
    return hashlib.sha256("\0".join(_code(ROOT / name) for name in files(covers)).encode()).hexdigest()[:12]


def stamped(row: Row, machine: str, covers: str) -> Row:
    return replace(row, machine=machine, covers=covers, digest=digest(covers))


def is_stale(row: Row) -> bool:
    """Whether the code has changed since the row was measured. Of a row without a hash, nobody can say otherwise."""
    return row.digest != digest(row.covers)
