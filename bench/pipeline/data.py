"""The skeleton sampler, the NTU parser and the cache."""

import functools
import json
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from fastfusion import data
from fastfusion.bench.harness.machine import ON_GPU
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.bench.harness.timing import capture, device_times, wall_times
from fastfusion.data import _native

_NTU120_CLIPS = 114_480
_NTU_SAMPLING = data.Sampling(frames=120, frame_sampling="crop")
# Run in a process of its own, so that peak memory is the load's alone.
_LOAD = """
import json, os, re, sys, time
os.environ["FASTFUSION_CACHE"] = sys.argv[2]
from fastfusion.data import load
peak = lambda: int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1024
before, start, cpu = peak(), time.perf_counter(), time.process_time()
dataset = load(sys.argv[1])
costs = [time.perf_counter() - start, time.process_time() - cpu, peak() - before]
print(json.dumps([*costs, len(dataset), dataset.skeleton.nbytes]))
"""


def _cpu_seconds(work: Callable[[], object], at_least: float = 0.3) -> float:
    work()
    start, calls = time.thread_time(), 0
    while (spent := time.thread_time() - start) < at_least:
        work()
        calls += 1
    return spent / calls


def _clips(count: int, persons: int) -> data.Clips:
    random = np.random.default_rng(0)
    arrays = (random.standard_normal((persons, random.integers(42, 125), 25, 3), np.float32) for _ in range(count))
    return data.read_clips(arrays, channels="xyz", persons=2)


def _python_feeder(clip: np.ndarray, random: np.random.Generator | None) -> torch.Tensor:
    """NTU's crop, resize and rotation for one clip [P,T,V,C], as a PyTorch Dataset would do them."""
    persons, frames = clip.shape[:2]
    start, length = frames // 40, frames - 2 * (frames // 40)
    if random:
        length = min(max(int(frames * random.uniform(0.5, 1)), 64), frames)
        start = int(random.integers(frames - length + 1))
    crop = torch.from_numpy(clip[:, start : start + length] - clip[0, 0, 1]).permute(0, 2, 3, 1).reshape(1, -1, length)
    resized = torch.nn.functional.interpolate(crop, 120, mode="linear").reshape(persons, 25, 3, 120)
    turn = np.eye(3, dtype=np.float32)
    for axis, angle in enumerate(random.uniform(-0.3, 0.3, 3) if random else ()):
        plane = [(axis + 1) % 3, (axis + 2) % 3]
        turn[plane] = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) @ turn[plane]
    return (torch.from_numpy(turn) @ resized).permute(2, 3, 1, 0)


def _cpu_sampler() -> Iterator[Row]:
    random = np.random.default_rng(1)
    for persons in (2, 1):
        clips = _clips(2000, persons)
        store, sampler = clips.skeleton, data.SkeletonSampler(clips, _NTU_SAMPLING)
        assert store is not None
        torch.testing.assert_close(sampler([5])[0, ..., :persons], _python_feeder(store[5], None), atol=1e-4, rtol=0)
        for stream in data.STREAMS:
            streamed = sampler.with_sampling(data.Sampling(120, stream, "crop"))

            def draw(streamed: data.SkeletonSampler = streamed) -> object:
                return streamed(random.integers(2000, size=32), (0, 0, 0))

            problem = f"CPU core, 120 frames, {persons} of 2 persons, {stream}"
            yield Row("data", problem, OURS, 32 / _cpu_seconds(draw), "clips/s")
            if stream == "joint":

                def feed(store: data.ClipStore = store) -> object:
                    return torch.stack([_python_feeder(store[i], random) for i in random.integers(2000, size=32)])

                threads = torch.get_num_threads()
                torch.set_num_threads(1)
                yield Row("data", problem, "NumPy and PyTorch feeder", 32 / _cpu_seconds(feed), "clips/s")
                torch.set_num_threads(threads)


def _gpu_sampler() -> Iterator[Row]:
    clips, key = _clips(4000, 2), torch.tensor([0, 1, 2], device="cuda")
    sampler = data.SkeletonSampler(clips, _NTU_SAMPLING, device="cuda", dtype=torch.bfloat16)
    ucla = data.Sampling(56, "joint", "random", 1.0472, "yx", "range")
    augmented = data.Sampling(120, "bone_motion", "crop", mirror=0.5, scale=0.1, noise=0.01, part_dropout=0.3)
    for label, size, sampling in [
        ("32×3×120×25×2", 32, _NTU_SAMPLING),
        ("32×3×120×25×2, bone motion, all augmentations", 32, augmented),
        ("16×3×56×25×2, NW-UCLA's steps", 16, ucla),
        ("1×3×120×25×2", 1, _NTU_SAMPLING),
        ("1024×3×120×25×2", 1024, _NTU_SAMPLING),
    ]:
        indices = torch.randint(4000, (size,), device="cuda")
        draw = functools.partial(sampler.with_sampling(sampling), indices, key)
        expected = data.SkeletonSampler(clips, sampling)(indices.cpu(), key.cpu())
        torch.testing.assert_close(draw().cpu(), expected.bfloat16())
        yield Row("data", f"GPU batch {label}", OURS, device_times({OURS: capture(draw)})[OURS])

    # A spinning kernel stands in for a training step of about 10 ms.
    step = functools.partial(torch.cuda._sleep, 20_000_000)
    on_host = data.SkeletonSampler(clips, _NTU_SAMPLING, device="cuda", dtype=torch.bfloat16, resident=False)
    order = np.random.default_rng(0).integers(4000, size=32)
    works: dict[str, Callable[[], object]] = {
        "the step alone": step,
        OURS: lambda: (sampler(order, (0, 1, 2)), step()),
        "fastfusion from host memory": lambda: (on_host(order, (0, 1, 2)), step()),
    }
    for name, microseconds in wall_times(works, rounds=3, calls=30).items():
        yield Row("data", "GPU batch of 32 and a 10 ms step", name, microseconds)
    yield Row(
        "data", "GPU batch of 32, call from Python", OURS, wall_times({OURS: lambda: sampler(order, (0, 1, 2))})[OURS]
    )


def _ntu_text(random: np.random.Generator, frames: int, bodies: int) -> bytes:
    """A clip with the field widths of real files: about 2.5 KB for each body and frame."""
    scales = [0.2, 0.5, 0.1, 20, 40, 60, 100, 0.4, 0.4, 0.4, 0.4]
    lines = [str(frames)]
    for _ in range(frames):
        lines.append(str(bodies))
        for body in range(bodies):
            lines += [f"{72057594037931101 + body} 0 1 1 1 1 0 0.02764709 0.05745083 2", "25"]
            joints = random.normal([0.2, 0, 3.5, 270, 200, 1000, 540, 0, 0, 0, 0], scales, (25, 11))
            lines += [" ".join(f"{value:.7G}" for value in joint) + " 2" for joint in joints]
    return "\r\n".join([*lines, ""]).encode()


def _python_parse(content: bytes) -> np.ndarray:
    """Converts only x, y and z, and does not choose among bodies."""
    lines, poses = iter(content.decode().splitlines()), []
    for _ in range(int(next(lines))):
        for _ in range(int(next(lines))):
            next(lines)
            poses.append([[float(field) for field in next(lines).split()[:3]] for _ in range(int(next(lines)))])
    return np.array(poses, np.float32)


def _parser() -> Iterator[Row]:
    random = np.random.default_rng(0)
    for bodies in (1, 2):
        texts = [_ntu_text(random, 80, bodies) for _ in range(48)]  # too many for a branch predictor to learn
        ours = functools.partial(_native.parse_ntu, max_frames=300)
        np.testing.assert_array_equal(np.sort(ours(texts[0]), None), np.sort(_python_parse(texts[0]), None))
        for name, parse in ((OURS, ours), ("plain Python", _python_parse)):
            seconds = _cpu_seconds(functools.partial(lambda parse, texts: list(map(parse, texts)), parse, texts))
            yield Row(
                "data", f"NTU text, CPU core, bodies: {bodies}", name, sum(map(len, texts)) / 1e6 / seconds, "MB/s"
            )


def _write_ntu(folder: Path, clips: int) -> None:
    """Clips of 42 to 124 frames, two bodies in the 26 classes that have them. Links stand in for 30 GB of text."""
    random = np.random.default_rng(0)
    (folder / "clips").mkdir()
    for bodies in (1, 2):
        for variant, frames in enumerate(np.linspace(42, 124, 12).astype(int)):
            (folder / f"{bodies}-{variant}").write_bytes(_ntu_text(random, frames, bodies))
    for clip in range(clips):
        take, action = divmod(clip, 120)
        name = f"S{take % 32 + 1:03}C{take % 3 + 1:03}P{take // 9 + 1:03}R001A{action + 1:03}.skeleton"
        (folder / "clips" / name).hardlink_to(folder / f"{1 + (action % 120 >= 94)}-{take % 12}")


def _load(problem: str, path: Path, cache: Path) -> Iterator[Row]:
    for action in ("build", "open from the cache"):
        printed = subprocess.run([sys.executable, "-c", _LOAD, path, cache], check=True, stdout=subprocess.PIPE).stdout
        seconds, cpu_seconds, mib, clips, size = json.loads(printed)
        note = f"{cpu_seconds:.2f} CPU s; {clips:,} clips stored in {size / 1e9:.2f} GB"
        yield Row("data", f"{problem}: {action}", OURS, seconds, "s", peak_mib=mib, note=note)


def _cache(clips: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _write_ntu(folder, clips)
        yield from _load(f"cache, {clips:,} NTU files", folder / "clips", folder / "cache")


def _zip(clips: int = 1200) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _write_ntu(folder, clips)
        with zipfile.ZipFile(folder / "clips.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for file in (folder / "clips").iterdir():
                archive.write(file, file.name)
        yield from _load(f"cache, zip of {clips:,} NTU files", folder / "clips.zip", folder / "cache")


def measure(match: str = "") -> Iterator[Row]:
    """`--match` picks among the names below. The largest needs 4 GB in the temporary folder."""
    parts: dict[str, Callable[[], Iterator[Row]]] = {
        "sampler on a CPU": _cpu_sampler,
        **({"sampler on a GPU": _gpu_sampler} if ON_GPU else {}),
        "parser": _parser,
        "cache of a zip": _zip,
        "cache of a tenth": functools.partial(_cache, _NTU120_CLIPS // 10),
        "cache of NTU-120": functools.partial(_cache, _NTU120_CLIPS),
    }
    for name, part in parts.items():
        if match in name:
            yield from part()
