"""The units that the name of a column may state."""

import functools
import math
import re

_DEGREE, _GRAVITY = math.pi / 180, 9.80665
# For each quantity, its units as multiples of one of them.
_QUANTITIES = {
    "acc": {"m/s2": 1.0, "cm/s2": 0.01, "mm/s2": 0.001, "ft/s2": 0.3048, "g": _GRAVITY, "mg": _GRAVITY / 1000},
    "gyro": {"rad/s": 1.0, "deg/s": _DEGREE, "mdeg/s": _DEGREE / 1000, "rpm": 6 * _DEGREE},
    "mag": {"ut": 1.0, "nt": 0.001, "mt": 1000.0, "gauss": 100.0, "mgauss": 0.1},
    "angle": {"rad": 1.0, "deg": _DEGREE},
    "length": {"m": 1.0, "cm": 0.01, "mm": 0.001},
    "time": {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9},
}
QUANTITY = {unit: quantity for quantity, units in _QUANTITIES.items() for unit in units}
SIZE = {unit: size for units in _QUANTITIES.values() for unit, size in units.items()}

# Applied in order, these turn any usual spelling into the one above.
_SPELLINGS = (
    (r"[\s^*·()\[\]]", ""),
    (r"degrees?|[°º]", "deg"),
    (r"radians?", "rad"),
    (r"met(er|re)s?", "m"),
    (r"sec(ond)?s?", "s"),
    (r"tesla", "t"),
    (r"^millis?$", "ms"),
    (r"^(micro|nano)s?$", r"\1s"),
    (r"^milli", "m"),
    (r"^centi", "c"),
    (r"^(micro|[µμ])", "u"),
    (r"^nano", "n"),
    (r"^(m?)dps$", r"\1deg/s"),
    (r"(?<=[md])(/|_?per_?|_|p)?s(²|-?2|/s)$", "/s2"),
    (r"(?<=rad|deg)(_?per_?|_|p)?s(-1)?$", "/s"),
)


@functools.lru_cache(maxsize=4096)
def as_unit(text: str) -> str:
    """The unit that `text` spells, or ""."""
    text = text.lower()
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text if text in SIZE else ""


@functools.lru_cache(maxsize=4096)
def split_unit(name: str) -> tuple[str, str]:
    """A column's name without its unit, and that unit or "": for "Gyro X (°/s)" as for "gyro_x_dps"."""
    for start in re.finditer(r"[(\[]|(?<=[xyzXYZ])[ _]", name[:200]):
        if unit := as_unit(name[start.start() :].lstrip("_")):
            return name[: start.start()].strip(), unit
    return name, ""
