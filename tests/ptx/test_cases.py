"""The table of cases, on the compiled kernels. `--every-case` runs all the small ones in place of the selection."""

import torch

from fastfusion.verify import Case, all_cases, check
from tests.cudnn_stand_in import standing_in_for_cudnn
from tests.kernel_names import kernels_by_file
from tests.ptx.emulator.driver import emulating

CAPABILITIES = (90, 89, 80)
CASES = {case.name: case for case in all_cases() if not case.gpu_only}
CPU = torch.device("cpu")

# These reach all kernels but two, as an H100 runs them in bfloat16.
ON_HOPPER = (
    "add_layer_norm: two stacks, float32 stream",
    "align_modalities: absent tokens, 71 steps",
    "beta_attention: masked, β = 0, 7 tokens",
    "beta_attention_packed: 150 tokens, D = 32",
    "beta_attention_packed: masked, causal, learned β, 259 tokens",
    "beta_attention: decoding, grouped heads, sinks, a window, halves, 7 tokens",
    "beta_attention_packed: a bias, dropout, masked, causal, 67 tokens",
    "batch_norm_act: sample weights, NaN in absent samples",
    "contrastive_loss: small",
    "linear_act: two stacks, one past a tile",
    "normalised_csa: constant",
    "projected_attention: one past a tile",
    "temporal_shift: channels-last, past a tile",
)
# These reach the other tensor-core instructions.
ELSEWHERE = (
    ("beta_attention_packed: masked, 16 tokens, D = 64", torch.float16, 80),
    ("linear_act: prime sizes, GELU", torch.bfloat16, 89),
    ("axis_attention_packed: time, 257 tokens, some absent", torch.float32, 90),
)


def pytest_generate_tests(metafunc):
    if "capability" not in metafunc.fixturenames:
        return
    rows = ELSEWHERE
    if metafunc.config.getoption("every_case"):
        rows = [(name, dtype, gpu) for gpu in CAPABILITIES for name, case in CASES.items() for dtype in case.dtypes]
    ids = [f"sm_{gpu} {str(dtype).removeprefix('torch.')} {name}" for name, dtype, gpu in rows]
    metafunc.parametrize(("name", "dtype", "capability"), rows, ids=ids)


def kernels_that_pass(case, dtype, capability):
    """The second call is a replay, wherever the operator has one."""
    with emulating(capability) as emulation:
        first, second = check(case, dtype, CPU), check(case, dtype, CPU)
    assert first.passed, (case.name, first.fault, first.worst)
    assert second == first, (case.name, first, second)
    return set(emulation.launched)


def test_a_case_passes(name, dtype, capability):
    assert kernels_that_pass(CASES[name], dtype, capability)


def test_a_selection_reaches_every_kernel():
    reached = set().union(*(kernels_that_pass(CASES[name], torch.bfloat16, 90) for name in ON_HOPPER))
    reached |= kernels_that_pass(CASES["linear_act: many deep rows"], torch.float32, 90)
    with standing_in_for_cudnn():
        case = Case("beta_attention_packed", "for cuDNN", lambda: {"qkv": torch.randn(1, 259, 3, 2, 16), "beta": 9.0})
        reached |= kernels_that_pass(case, torch.bfloat16, 90)
    assert reached == kernels_by_file().keys(), reached ^ kernels_by_file().keys()
