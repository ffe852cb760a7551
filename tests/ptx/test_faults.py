"""The emulator fails where it should. Each kernel here is right with one switch, and has a classic fault without it."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from fastfusion.kernels.runtime.launch import launch
from fastfusion.kernels.runtime.replay import replayed
from fastfusion.verify import all_cases, check
from tests.ptx.emulator import syntax
from tests.ptx.emulator.driver import emulating
from tests.ptx.emulator.faults import Race, StrayAccess, Unsupported


@triton.jit
def copy(target, source, length, LOAD_MASK: tl.constexpr, STORE_MASK: tl.constexpr):
    index = tl.arange(0, 128)
    values = tl.load(source + index, (index < length) if LOAD_MASK else None)
    tl.store(target + index, values, (index < length) if STORE_MASK else None)


@pytest.mark.parametrize(("masks", "instruction"), [((False, True), "ld.global"), ((True, False), "st.global")])
def test_a_missing_mask_fails_though_it_stays_inside_the_allocation(masks, instruction):
    target, source = torch.zeros(200), torch.arange(200.0)
    with emulating(90):
        launch(copy, (1,), target[:100], source[:100], 100, True, True)
        assert target.tolist() == [*range(100), *[0] * 100]
        with pytest.raises(StrayAccess, match=rf"(?s)element 100 lie outside.*test_faults.py:\d+: .*{instruction}"):
            launch(copy, (1,), target[:100], source[:100], 100, *masks)


def test_an_ignored_stride_fails():
    with emulating(90), pytest.raises(StrayAccess, match=r"element 1 lie outside .* strides \(2,\)"):
        launch(copy, (1,), torch.zeros(100), torch.zeros(200)[::2], 100, True, True)


def test_an_overrun_into_another_argument_fails():
    both = torch.zeros(200)
    with emulating(90), pytest.raises(StrayAccess, match="element 100 lie outside"):
        launch(copy, (1,), both[100:], both[:100], 100, False, True)


@triton.jit
def count_programs(total, ATOMIC: tl.constexpr):
    if ATOMIC:
        tl.atomic_add(total, 1, sem="relaxed")
    else:
        tl.store(total, tl.load(total) + 1)


@triton.jit
def shift_down(target, source):
    tl.store(target + tl.program_id(0), tl.load(source + tl.program_id(0)))


def test_two_programs_that_write_one_address_fail():
    total = torch.zeros((), dtype=torch.int32)
    with emulating(90):
        launch(count_programs, (5,), total, True, num_warps=1)
        assert total == 5
        with pytest.raises(Race, match=r"(?s)ld.global.*another writes.*st.global"):
            launch(count_programs, (5,), total, False, num_warps=1)


def test_a_program_that_reads_what_a_distant_one_writes_fails():
    x = torch.arange(2000.0)
    with emulating(90):
        launch(shift_down, (1000,), x[:1000], x[1000:], num_warps=1)
        assert torch.equal(x[:1000], x[1000:])
        with pytest.raises(Race, match=r"(?s)one program.*ld.global.*st.global"):
            launch(shift_down, (1000,), x[:1000], x[999:1999], num_warps=1)


@triton.jit
def reverse(target, scratch, BARRIER: tl.constexpr):
    index = tl.arange(0, 128)
    tl.store(scratch + index, index)
    if BARRIER:
        tl.debug_barrier()
    tl.store(target + index, tl.load(scratch + 127 - index))


def test_a_missing_barrier_between_warps_fails():
    target, scratch = torch.zeros(2, 128, dtype=torch.int32)
    with emulating(90):
        launch(reverse, (1,), target, scratch, True)
        assert target.tolist() == list(range(128))[::-1]
        with pytest.raises(Race, match="one warp"):
            launch(reverse, (1,), target, scratch, False)


def checked(name, capability, dtype=torch.bfloat16):
    (case,) = (case for case in all_cases() if case.name == name)
    with emulating(capability):
        return check(case, dtype, torch.device("cpu"))


def miscompiling(old, new):
    """Edits each kernel's PTX on its way to the emulator."""
    return mock.patch("tests.ptx.emulator.driver.parse", lambda ptx: syntax.parse(ptx.replace(old, new)))


PIPELINED = "linear_act: two stacks, one past a tile"


def test_a_missing_barrier_around_shared_memory_fails():
    with miscompiling("bar.sync", "bar.warp.sync"), pytest.raises(Race, match="shared"):
        checked(PIPELINED, 90)


def test_a_missing_wait_for_a_copy_fails():
    assert checked(PIPELINED, 90).passed
    with miscompiling("cp.async.wait_group", "prefetch"):
        assert not checked(PIPELINED, 90).passed


def test_an_unknown_modifier_is_not_ignored():
    with miscompiling("add.f32", "add.rz.f32"), pytest.raises(Unsupported, match=r"add\.rz"):
        checked(PIPELINED, 90)


def test_a_replay_is_checked_too():
    @replayed
    def copied(x):
        launch(copy, (1,), target := torch.empty_like(x), x, len(x), True, True)
        return target

    x = torch.arange(100.0)
    with emulating(90) as emulation:
        assert torch.equal(copied(x), copied(x.clone()))
        assert emulation.replayed == {"copy": 1}
        with (
            mock.patch("torch.empty_strided", lambda *_, **__: torch.empty(50)),
            pytest.raises(StrayAccess, match="lie outside"),
        ):
            copied(x)


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="`make test-ptx` runs it under Triton 3.6")
def test_triton_3_6_miscompiles_a_turned_tile_behind_an_8_bit_mask():
    name = "beta_attention: masked, β = 0, 7 tokens"
    assert checked(name, 90).passed
    with mock.patch.object(torch.Tensor, "int", lambda mask: mask):  # takes out the launcher's way around it
        worst = checked(name, 90).worst
    assert worst.fused > 10 * worst.allowed
