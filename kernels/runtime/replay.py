"""Repeats a launcher's launches without running the launcher, for calls so small that the host's time is all."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from fastfusion import backend
from fastfusion.kernels.common.rope import is_kept
from fastfusion.kernels.runtime.launch import Recording, dot_precision, is_recording, launches, recording
from fastfusion.kernels.runtime.tuned import on_change

MOST_SIGNATURES = 1024


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Replay:
    """Launches, with each tensor reduced to an offset into one of the launcher's inputs, results or scratch buffers."""

    def __init__(self, recorded: Recording, inputs: list[Tensor], result: Any) -> None:
        """Raises LookupError if launching is not all that the launcher did: it also copied, or summed afterwards."""
        self._pack = next if isinstance(result, Tensor) else type(result)
        results = [result] if isinstance(result, Tensor) else list(result)
        fresh = results + [x for x in recorded.scratch if not any(x is y for y in results)]
        self._results, self._layouts = len(results), [(y.shape, y.stride(), y.dtype, y.device) for y in fresh]
        sources, used = inputs + fresh, set()
        owners: dict[int, list[int]] = {}
        for index, source in enumerate(sources):
            owners.setdefault(_storage(source), []).append(index)

        # Not recursive: a closure that names itself would keep the tensors alive until a garbage collection.
        def address(x: Any, patches: list[tuple[int, int | None, int, int]], position: int, field: int | None) -> Any:
            if not isinstance(x, Tensor):
                return x
            if x.numel() and not is_kept(x):
                owner, *others = owners[_storage(x)]
                if others:  # the next call's tensors may not overlap
                    raise LookupError
                patches.append((position, field, owner, x.data_ptr() - sources[owner].data_ptr()))
                used.add(owner)
            return x.data_ptr()

        self._launches = []
        for name, binary, grid, arguments in recorded.launches:
            patches: list[tuple[int, int | None, int, int]] = []
            template = [
                tuple(address(y, patches, position, field) for field, y in enumerate(x))
                if isinstance(x, tuple) and any(isinstance(y, Tensor) for y in x)
                else address(x, patches, position, None)
                for position, x in enumerate(arguments)
            ]
            self._launches.append((name, binary[(*grid, 1, 1)[:3]], template, patches))
        for index, y in enumerate(fresh, len(inputs)):
            if y.numel() and (index not in used or y.nbytes != y.untyped_storage().nbytes()):
                raise LookupError

    def __call__(self, addresses: list[int], stream: int) -> Any:
        """`addresses` are those of the inputs."""
        fresh = [torch.empty_strided(*layout[:2], dtype=layout[2], device=layout[3]) for layout in self._layouts]
        addresses += map(Tensor.data_ptr, fresh)
        for name, run, template, patches in self._launches:
            arguments = template.copy()
            for position, field, source, offset in patches:
                old, new = arguments[position], addresses[source] + offset
                arguments[position] = new if field is None else (*old[:field], new, *old[field + 1 :])
            launches[name] += 1
            run(*arguments, stream=stream)
        return self._pack(iter(fresh[: self._results]))


def _stream(device: int) -> int | None:
    """The current stream, if this is the current GPU."""
    return torch._C._cuda_getCurrentRawStream(device) if device >= 0 and device == torch._C._cuda_getDevice() else None


def _switches(x: Tensor) -> tuple[str, bool, bool]:
    """torch's own settings that launchers choose kernels by."""
    return dot_precision(x), torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.cudnn_sdp_enabled()


def _describe(values: Any, inputs: list[Tensor]) -> tuple[Any, ...]:
    """All that a launcher can see of its arguments. The tensors among them are added to `inputs`."""
    signature: list[Any] = []
    for x in values:
        if isinstance(x, Tensor):
            inputs.append(x)
            signature.append((x.shape, x.stride(), x.dtype, x.data_ptr() % 16))
        else:
            signature.append(_describe(x, inputs) if isinstance(x, (list, tuple)) else x)
    return tuple(signature)


def replayed(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """`launcher`, skipped wherever a call with the same signature came down to fresh buffers and launches.

    Only kernels may write to the launcher's arguments, results and `scratch` buffers.
    """
    replays: dict[tuple[Any, ...], Replay | None] = {}
    on_change.append(replays.clear)

    @wraps(launcher)
    def run(*arguments: Any) -> Any:
        stream = _stream(device := arguments[0].get_device())
        if stream is None or is_recording() or "replay" in backend.disabled:
            return launcher(*arguments)
        inputs: list[Tensor] = []
        key = (device, _switches(arguments[0]), _describe(arguments, inputs))
        if (replay := replays.get(key)) is not None:
            return replay(list(map(Tensor.data_ptr, inputs)), stream)
        if key in replays:
            return launcher(*arguments)

        with recording() as recorded:
            result = launcher(*arguments)
        if len(replays) >= MOST_SIGNATURES:
            replays.clear()
        try:
            replays[key] = Replay(recorded, inputs, result) if recorded.launches else None
        except LookupError:
            replays[key] = None
        return result

    return run
