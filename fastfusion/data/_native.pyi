import numpy as np

MAX_RANDOM_FRAMES: int

class Store:
    def __init__(self, *, values: int, offsets: int, frames: int, clips: int, joints: int, channels: int) -> None: ...

class Batch:
    def __init__(
        self,
        *,
        indices: int,
        key: int,
        times: int,
        size: int,
        steps: int,
        frames: int,
        stride: int,
        out: int,
        precision: int,
        strides: list[int],
    ) -> None: ...

class SkeletonSettings:
    def __init__(self, **fields: float) -> None: ...

class InertialSettings:
    def __init__(self, *, mean: int, deviation: int, rotation: float, scale: float, noise: float) -> None: ...

def sample(
    store: Store, batch: Batch, settings: SkeletonSettings | InertialSettings, place: tuple[int, int] | None
) -> None: ...
def draw_uniform(key: int, size: int, columns: int, binned: bool, out: int, place: tuple[int, int] | None) -> None: ...
def cuda_ready(device: int) -> bool: ...
def parse_ntu(content: bytes, max_frames: int) -> np.ndarray: ...
