"""Random sizes, from the ranges that users bring."""

from dataclasses import dataclass
from math import ceil, exp, log, prod
from random import Random


@dataclass(frozen=True)
class Ranges:
    """Both ends are included."""

    joints: tuple[int, int] = (17, 33)
    frames: tuple[int, int] = (24, 300)
    batch: tuple[int, int] = (1, 256)
    width: tuple[int, int] = (32, 512)
    side: tuple[int, int] = (7, 160)  # of an image's feature map
    length: tuple[int, int] = (2, 8192)
    steps: tuple[int, int] = (2, 300)
    modalities: tuple[int, int] = (2, 6)
    heads: tuple[int, int] = (1, 16)
    head_size: tuple[int, int] = (8, 128)
    elements: int = 2**27  # of a problem's largest tensor, so that its float32 oracle and every peer fit in memory


TOY = Ranges((2, 3), (7, 12), (2, 3), (32, 48), (3, 6), (2, 9), (2, 20), (2, 3), (1, 2), (8, 16))
"""Small enough for Triton's interpreter."""
ON_A_CPU = Ranges(
    frames=(24, 120),
    batch=(1, 32),
    width=(32, 256),
    side=(7, 64),
    length=(2, 2048),
    steps=(2, 64),
    heads=(1, 8),
    elements=2**22,
)


class Sizes(Random):
    def __init__(self, seed: str, ranges: Ranges) -> None:
        super().__init__(seed)
        self.ranges = ranges

    def between(self, low: int, high: int, multiple: int = 1) -> int:
        """Log-uniform, so that each doubling is as likely as the next."""
        return multiple * int(exp(self.uniform(log(ceil(low / multiple)), log(high // multiple + 1))))

    def of(self, name: str, multiple: int = 1) -> int:
        low, high = getattr(self.ranges, name)
        return self.between(low, high, multiple)

    def batch(self, *sample: int) -> int:
        """A batch size for samples whose largest tensor has this shape."""
        low, high = self.ranges.batch
        return self.between(low, max(min(high, self.ranges.elements // prod(sample)), low))

    def grid(self) -> tuple[int, int]:
        """MAFormer's segments and tokens."""
        return ceil(self.of("frames") / 6), 6 * self.of("joints")

    def image(self) -> tuple[int, int]:
        """Square, or as wide as a video frame."""
        width = self.of("side")
        return ceil(width * self.choice((1, 1, 3 / 4, 9 / 16))), width

    def feature_map(self, multiple: int) -> tuple[tuple[int, ...], bool]:
        """[B,C,H,W] of a skeleton model or of an image model, and whether it is channels-last."""
        channels, is_image = self.of("width", multiple), self.random() < 2 / 3
        sample = (channels, *(self.image() if is_image else self.grid()))
        return (self.batch(*sample), *sample), not is_image or self.random() < 0.5

    def tokens(self) -> tuple[int, int, int, int]:
        """UCFFormer's [B,N,T,C]."""
        sample = (self.of("modalities"), self.of("steps"), self.of("width", 8))
        return self.batch(4, *sample), *sample
