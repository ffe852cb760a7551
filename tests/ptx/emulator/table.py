"""The table from an opcode to the function that carries it out."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tests.ptx.emulator.faults import Unsupported


class Semantics(NamedTuple):
    run: Callable  # (threads, instruction, *operands)
    modifiers: str  # a pattern for each one that `run` honours, or that cannot change a result
    together: str | None  # "warp" or "program", if all of its threads must arrive first


_TABLE = {}


def carries_out(*opcodes, modifiers="", together=None):
    def register(run):
        _TABLE.update(dict.fromkeys(opcodes, Semantics(run, modifiers, together)))
        return run

    return register


@cache
def semantics(opcode, modifiers):
    found = _TABLE.get(opcode)
    if found is None or not all(re.fullmatch(found.modifiers, modifier) for modifier in modifiers):
        raise Unsupported(".".join([opcode, *sorted(modifiers)]))
    return found
