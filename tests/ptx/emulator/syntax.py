"""Parses the one kernel in a module of PTX."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from tests.ptx.emulator.numbers import TYPES, Type


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    """`@!%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1 + 8]` has a guard, an opcode, 2 modifiers, a type and 2 operands."""

    guard: str | None
    negated: bool
    opcode: str
    modifiers: frozenset[str]
    types: tuple[Type, ...]
    operands: list[str | list[str] | Address]
    text: str
    origin: str  # the line of Triton that it was compiled from

    def __str__(self):
        return f"{self.origin}: {' '.join(self.text.split())[:120]}"


class Parameter(NamedTuple):
    name: str
    bits: int
    is_pointer: bool


class Kernel(NamedTuple):
    name: str
    parameters: list[Parameter]
    register_bits: dict[str, int]  # by the name without its number
    instructions: list[Instruction]
    labels: dict[str, int]


_STATEMENT = re.compile(
    r"""[\s{}]*(?:
        \.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*
      | (?P<label>[$\w]+):(?!:)
      | \.reg\s+\.(?P<type>\w+)\s+(?P<register>[%\w]+)[^;]*;
      | \.pragma[^;]*;
      | (?P<text>(?:@(?P<negated>!?)(?P<guard>\S+)\s+)?(?P<name>[a-z][\w.:]*)\s*(?P<operands>[^;]*));
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{([^}]*)\}|\[([^]]*)\]|([^,\s]+)")


def _operand(vector, address, plain):
    if vector:
        return vector.replace(",", " ").split()
    if address:
        base, _, offset = address.replace(" ", "").partition("+")
        return Address(base, int(offset or "0", 0))
    return plain


@cache
def _name(name):
    opcode, *words = name.split(".")
    return opcode, frozenset(words).difference(TYPES), tuple(TYPES[word] for word in words if word in TYPES)


@lru_cache(maxsize=128)
def parse(ptx):
    files = {number: "/".join(Path(path).parts[-2:]) for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
    ptx = re.split(r"\.file|\.section", re.sub(r"//.*", "", ptx))[0]
    name, header, body = re.search(r"\.entry (\w+)\((.*?)\{(.*)\}", ptx, re.DOTALL).groups()
    declared = re.findall(r"\.param \.[a-z](\d+)(.*?) (\w+),?\n", header)
    kernel = Kernel(name, [Parameter(name, int(bits), ".ptr" in rest) for bits, rest, name in declared], {}, [], {})
    position, origin = 0, name
    while found := _STATEMENT.match(body, position):
        position = found.end()
        if found["text"]:
            operands = [_operand(*groups) for groups in _OPERAND.findall(found["operands"])]
            guard = found["guard"], bool(found["negated"])
            kernel.instructions.append(Instruction(*guard, *_name(found["name"]), operands, found["text"], origin))
        elif found["file"]:
            origin = f"{files[found['file']]}:{found['line']}"
        elif found["label"]:
            kernel.labels[found["label"]] = len(kernel.instructions)
        elif found["register"]:
            kernel.register_bits[found["register"].rstrip("0123456789")] = TYPES[found["type"]].bits
    if rest := body[position:].strip("{} \t\n"):
        raise SyntaxError(f"{name}: cannot parse {rest[:80]!r}")
    return kernel
