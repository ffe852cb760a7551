"""Which tables are applied."""

import json
import os
import subprocess
import sys

import pytest

from fastfusion.errors import InputError
from fastfusion.kernels.runtime import tuned, tuned_table
from fastfusion.kernels.runtime.launch import Gpu

GPU = Gpu(80, 108, 163 * 1024, "NVIDIA A100")
SHIPPED = {"warps": 4, "stages": 2}


def table(changes, gpu=GPU, **more):
    return json.dumps({"format_version": 1, "platforms": {tuned_table.platform(gpu): {"site": changes}}} | more)


@pytest.fixture
def setting(tmp_path):
    def under(text, encoding="utf-8"):
        (tmp_path / "table.json").write_text(text, encoding=encoding)
        tuned.use_table(tmp_path / "table.json")
        return tuned.tuned("site", SHIPPED, {"warps": (2, 4, 8)}, GPU)

    yield under
    tuned.use_table(None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_changes_only_its_fields(setting, encoding):
    assert setting(table({"warps": 8}), encoding) == {"warps": 8, "stages": 2}


def test_a_table_from_another_gpu_or_triton_or_release_is_not_applied(setting, monkeypatch, tmp_path):
    texts = [table({"warps": 8}, GPU._replace(name="NVIDIA L4"))]
    for name, value in (
        ("version", lambda package: "0.1"),
        ("__file__", str(tmp_path / "runtime" / "other_kernels.py")),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(tuned_table, name, value)
            texts.append(table({"warps": 8}))
    for text in texts:
        with pytest.warns(UserWarning, match="is not applied: it was not tuned on NVIDIA A100"):
            assert setting(text) == SHIPPED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        (table({"warps": 8})[:-9], "damaged"),
        ("[" * 100_000, "damaged"),
        ("[]", "not a tuning table"),
        (table({}, format_version=2), "format version 2"),
        (table({"warps": "8"}), "whole numbers"),
        (table({"warps": 8.0}), "whole numbers"),
        (table([8]), "whole numbers"),
        (table({"warps": 3}), "'warps' cannot be 3"),
        (table({"stages": 2}), "'stages' cannot be 2"),
    ],
    ids=range(10),
)
def test_a_damaged_table_is_named(setting, text, cause):
    with pytest.raises(InputError, match=rf"table\.json: .*{cause}"):
        setting(text)


def test_the_variable_names_the_table(tmp_path):
    code = "from fastfusion.kernels.runtime import launch, tuned; tuned.tuned('site', {}, {}, launch.assumed_gpu)"
    environment = os.environ | {"FASTFUSION_TUNING": str(tmp_path / "absent.json")}
    errors = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True).stderr
    assert "absent.json: damaged or unreadable (No such file or directory)" in errors
