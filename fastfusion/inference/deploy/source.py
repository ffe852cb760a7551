"""The small predictor's file, and the plan in the model's metadata that it follows.

All that comes from a run, its class names above all, is JSON in the plan and never enters the code.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastfusion.errors import InputError
from fastfusion.files import blaming
from fastfusion.inference.deploy.bundle import bundle
from fastfusion.inference.deploy.runtime import OnnxPredictor
from fastfusion.inference.deploy.timelines import OnnxSegmenter
from fastfusion.tasks.base import Task

_MARK = "# Written by `fastfusion export`, and replaced by the next export of this model."
_ABOUT = '''"""Labels raw arrays as `fastfusion predict` does. It needs only Python 3.11, NumPy and onnxruntime.

    prediction = Predictor().predict(clip)  # a run on clips: has label, probabilities and reason
    spans = Predictor().scan(recording)     # a timeline run: each has start, end, label, confidence and reason

The predictor is at the end of this file. What comes before it is fastfusion's own code for cleaning and sampling clips.
"""
'''
_ENDING = """
class Predictor({base}):
    model = Path(__file__).with_name({model!a})
    stamp = "{stamp}"
    functions = {{{functions}}}


if __name__ == "__main__":
    Predictor.main()
"""


class SmallPredictor(NamedTuple):
    source: str
    plan: dict[str, Any]


def small_predictor(tasks: Mapping[str, Task], model_path: Path) -> SmallPredictor | None:
    """`tasks` are under the suffixes of their inputs. None if one of them reads nothing but video."""
    inputs = {suffix: task.plain_inputs() for suffix, task in tasks.items()}
    if not all(inputs.values()):
        return None
    functions = list(dict.fromkeys(sampler.func for own in inputs.values() for sampler in own.values()))
    kind = OnnxSegmenter if any(task.timeline for task in tasks.values()) else OnnxPredictor
    copied = bundle([kind, *functions], ("numpy", "onnxruntime"))
    base, *names = copied.names
    stamp = hashlib.sha256(copied.source.encode()).hexdigest()[:16]
    members = [
        {
            "suffix": suffix,
            "modalities": task.modalities,
            "format": task.format.to_dict(),
            "profile": task.facts.get("profile", {}),
            "timeline": task.facts.get("timeline"),
            "inputs": {m: (names[functions.index(own.func)], own.keywords) for m, own in inputs[suffix].items()},
        }
        for suffix, task in tasks.items()
    ]
    table = ", ".join(f'"{name}": {name}' for name in names)
    ending = _ENDING.format(base=base, model=model_path.name, stamp=stamp, functions=table)
    source = "\n".join([_MARK, _ABOUT, copied.source, ending])
    return SmallPredictor(source, {"stamp": stamp, "members": members})


def predictor_path(model_path: Path) -> Path:
    """A name that can be imported."""
    name = re.sub("[^A-Za-z0-9]+", "_", model_path.stem).strip("_")
    return model_path.with_name(f"{name if name[:1].isalpha() else f'model_{name}'.rstrip('_')}_predictor.py")


def check_replaceable(model_path: Path) -> None:
    path = predictor_path(model_path)
    with blaming(path):
        if path.exists() and not all(mark.encode() in path.read_bytes() for mark in (_MARK, f"({model_path.name!a})")):
            raise InputError(f"{path}: exists, and is not the predictor of {model_path.name}; choose another --out")
