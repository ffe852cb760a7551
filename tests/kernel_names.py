"""The kernels that the tests must reach."""

import ast
from pathlib import Path

from fastfusion import kernels


def kernels_by_file():
    """The Triton functions that no other one calls: whatever is launched, however it gets to `launch`."""
    functions = {
        node: path.name
        for path in Path(kernels.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(d) for d in node.decorator_list)
    }
    calls = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    called = {ast.unparse(call.func).rpartition(".")[2] for call in calls}
    return {function.name: file for function, file in functions.items() if function.name not in called}
