import numpy as np
import pytest
from scipy.io import savemat

from fastfusion.data import Source
from fastfusion.data.formats.matlab import read_variable
from fastfusion.errors import InputError


@pytest.mark.parametrize("compressed", [False, True])
def test_reads_what_scipy_writes(tmp_path, compressed):
    cube = np.random.default_rng(0).normal(0, 50, (5, 3, 7))
    wanted = {
        "x": cube,
        "single": cube.astype(np.float32),
        "a_long_name": cube.astype(np.int16),
        "one": np.uint8([[7]]),
    }
    others = {"text": "hello", "record": {"a": 1}, "cells": np.array([1, "a"], object), "complex": cube * 1j}
    savemat(tmp_path / "a.mat", others | wanted, do_compression=compressed)
    for name, array in wanted.items():
        np.testing.assert_array_equal(read_variable(Source(tmp_path / "a.mat"), name), array, strict=True)
    for name in [*others, "absent"]:
        with pytest.raises(InputError, match=f"no array of real numbers named {name}"):
            read_variable(Source(tmp_path / "a.mat"), name)


def test_a_damaged_type_code_gives_a_message(tmp_path):
    savemat(tmp_path / "a.mat", {"d_skel": np.ones((20, 3, 1))})
    content = bytearray((tmp_path / "a.mat").read_bytes())
    content[192] = 159
    (tmp_path / "a.mat").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mat: has no array"):
        read_variable(Source(tmp_path / "a.mat"), "d_skel")
