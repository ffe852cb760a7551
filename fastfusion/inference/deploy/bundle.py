"""Copies definitions out of this package, with all that they name, into source that stands alone."""

import ast
import builtins
import graphlib
import inspect
import itertools
import symtable
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

_PACKAGE = __name__.partition(".")[0]


class Name(NamedTuple):
    """A top-level name of a module, or with `name` empty the module itself."""

    module: str
    name: str

    @property
    def is_ours(self) -> bool:
        return self.module.partition(".")[0] == _PACKAGE


class Bundle(NamedTuple):
    """`names` are what the definitions that were asked for are called in `source`."""

    source: str
    names: list[str]


@dataclass
class _Module:
    lines: list[str]
    imported: dict[str, Name] = field(default_factory=dict)
    defined: dict[str, ast.stmt] = field(default_factory=dict)

    def text_of(self, statement: ast.stmt) -> str:
        """With its decorators and the comment above it."""
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())]) - 1
        while first and self.lines[first - 1].startswith("#") and not self.lines[first - 1].startswith("# fmt:"):
            first -= 1
        return "\n".join(self.lines[first : statement.end_lineno])


def bundle(roots: Iterable[Any], libraries: Collection[str]) -> Bundle:
    """`roots` are top-level functions and classes. They may need the standard library and `libraries`.

    Raises:
        ImportError: if they need anything else.
    """
    wanted = [Name(root.__module__, root.__name__) for root in roots]
    uses: dict[str, dict[ast.stmt, dict[str, Name]]] = {}  # by module and statement: what its global names mean
    spellings: dict[Name, str] = {}
    waiting = [(name.name, name) for name in wanted]
    for spelling, name in waiting:
        if name not in spellings:
            spellings[name] = _unused(name.name if name.is_ours else spelling, {*spellings.values(), *vars(builtins)})
            if name.is_ours:
                statement = _module(name.module).defined[name.name]
                uses.setdefault(name.module, {})[statement] = meanings = _meanings(name.module, statement)
                _check_imports(name, statement, meanings.values(), libraries)
                waiting += meanings.items()

    needs = {
        module: sorted({name.module for own in used.values() for name in own.values() if name.is_ours} - {module})
        for module, used in uses.items()
    }
    parts = ["\n".join(sorted(_import(name, spelled) for name, spelled in spellings.items() if not name.is_ours))]
    for module in graphlib.TopologicalSorter(needs).static_order():
        parts.append(f"# ---- From {module} ----")
        for statement in sorted(uses[module], key=lambda statement: statement.lineno):
            renamed = {old: spellings[name] for old, name in uses[module][statement].items() if spellings[name] != old}
            text = _module(module).text_of(statement)
            parts.append(_renamed(text, renamed) if renamed else text)
    return Bundle("\n\n\n".join(parts) + "\n", [spellings[name] for name in wanted])


@cache
def _module(name: str) -> _Module:
    source = inspect.getsource(import_module(name))
    module = _Module(source.split("\n"))
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            module.imported |= {alias.asname or alias.name: Name(alias.name, "") for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            module.imported |= {a.asname or a.name: Name(statement.module or "", a.name) for a in statement.names}
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            module.defined[statement.name] = statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            nodes = (node for target in targets for node in ast.walk(target))
            module.defined |= {node.id: statement for node in nodes if isinstance(node, ast.Name)}
    return module


def _meanings(module: str, statement: ast.stmt) -> dict[str, Name]:
    """The module's names that the statement defines or uses, each traced to where it is defined."""
    own = _module(module)
    used = dict.fromkeys(_globals(symtable.symtable(own.text_of(statement), module, "exec")))
    return {name: _origin(Name(module, name)) for name in used if name in own.defined or name in own.imported}


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
    for inner in table.get_children():
        yield from _globals(inner)


def _origin(name: Name) -> Name:
    while name.is_ours and name.name not in (module := _module(name.module)).defined:
        if name.name not in module.imported:
            raise ImportError(f"{name.module}.{name.name} is no function, class or constant, so it cannot be copied")
        name = module.imported[name.name]
    return name


def _check_imports(user: Name, statement: ast.stmt, names: Iterable[Name], libraries: Collection[str]) -> None:
    modules = [name.module for name in names if not name.is_ours]
    for node in ast.walk(statement):
        modules += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        modules += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
    for module in modules:
        if module.partition(".")[0] not in {*sys.stdlib_module_names, *libraries}:
            raise ImportError(f"{user.module}.{user.name} needs {module}, so it cannot stand alone")


def _unused(name: str, taken: Collection[str]) -> str:
    return next(new for new in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2))) if new not in taken)


def _import(name: Name, spelling: str) -> str:
    line = f"from {name.module} import {name.name}" if name.name else f"import {name.module}"
    return line if spelling == (name.name or name.module) else f"{line} as {spelling}"


def _renamed(text: str, new_names: Mapping[str, str]) -> str:
    """For two modules that give one name to different things."""
    (statement,) = ast.parse(text).body
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        statement.name = new_names.get(statement.name, statement.name)
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            node.id = new_names.get(node.id, node.id)
    return ast.unparse(statement)
