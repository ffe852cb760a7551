"""What the names of files and columns say."""

import functools
import re

# Separate files are set side by side in this order.
SENSORS = (
    r"(user|linear|total)?acc(el|eleration|elerometer)?",
    r"gyr(o|oscope)?|angular|rotationrate",
    r"mag(n|netic|netometer)?",
)
SENSOR_NAMES = ("acc", "gyro", "mag")
AXES = ("x", "y", "z", "w")
_INITIALS = {"a": "acc", "[gw]": "gyro", "m": "mag"}
SENSOR_WORD = re.compile("|".join(SENSORS), re.IGNORECASE)
# A hash or a UUID, whose letters may spell "acc" or "ada" by chance.
HASH = re.compile(
    r"(?<![a-z0-9])(?=[0-9a-f-]*[a-f][0-9-]+[a-f])[0-9a-f]{8,}(?:-[0-9a-f]{4,})*(?![a-z0-9])", re.IGNORECASE
)
PERSON_WORDS = "subject|subj|participant|performer|person|user|volunteer|actor|patient"
MODALITY_WORDS = {
    "skeleton": re.compile(r"skeletons?|poses?|keypoints|landmarks|joints", re.IGNORECASE),
    "inertial": re.compile(rf"inertial|imu|sensors?|{SENSOR_WORD.pattern}", re.IGNORECASE),
    "rgb": re.compile(r"rgb|colou?r|videos?", re.IGNORECASE),
}

# Applied in order to a name's words, these give each sensor and axis one spelling.
_SPELLINGS = (
    (r"\b(axis|axes|field|value)\b ?", ""),
    (r"\b(rotation|rot|angular|ang|gyro) (rate|velocity|vel|speed|rotation)", "gyro"),
    (r"\b(user|linear|lin|total|free)(?=acc)", r"\1 "),
    (r"\bq ?([wxyz0-3])$", r"quat \1"),
    (rf"\b({SENSOR_WORD.pattern}|gravity|quat)(?=[xyzw]\b)", r"\1 "),
    *((rf"\b({pattern})\b", name) for pattern, name in zip(SENSORS, SENSOR_NAMES, strict=True)),
    *((rf"(^{initial} ?|\b{initial})([xyz])(?=[ 0-9]*$)", rf"{name} \2") for initial, name in _INITIALS.items()),
)
_ANGLES = ("roll", "pitch", "yaw", "azimuth")
_OTHER_MOTION = re.compile(r"gravity|quat(ernion)?|orientation|attitude|rotation|rot|euler")
_VARIETY = re.compile(r"\b(?:(?:user|linear|total) )?(?:acc|gyro|mag)\b(?: uncalibrated)?")


def words(name: str) -> list[str]:
    """A column's or file's name as lower-case words and numbers: "leftWrist_X (px)" gives left, wrist, x."""
    name = re.sub(r"\(.*?\)|\[[^0-9].*?\]", " ", HASH.sub(" ", name[:200]))
    return re.findall(r"[^\W\d_]+|[0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def column_range(entry: str) -> range | None:
    """The columns that an option gives as 4 or 4-9, counted from 1. None for a name."""
    span = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", entry.strip())
    return range(int(span[1]) - 1, int(span[2] or span[1])) if span else None


@functools.lru_cache(maxsize=4096)
def channel_name(column: str) -> str:
    """One spelling of a column's name, ending in its sensor and axis: "wristRotationRateX" gives "wrist gyro x"."""
    found = dict.fromkeys(_respelled(column).split())
    return " ".join(sorted(found, key=lambda word: (word in SENSOR_NAMES) + 2 * (word in AXES)))


def _respelled(name: str) -> str:
    text = " ".join(words(name))
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


@functools.lru_cache(maxsize=4096)
def is_motion(channel: str) -> bool:
    """Whether a `channel_name` is of a sensor's axis, or of an orientation."""
    found = channel.split()
    has_axis = any(word in AXES or word.isdecimal() for word in found)
    return (has_axis and names_a_sensor(channel)) or any(word in _ANGLES for word in found)


def names_a_sensor(channel: str) -> bool:
    return any(word in SENSOR_NAMES or _OTHER_MOTION.fullmatch(word) for word in channel.split())


@functools.lru_cache(maxsize=4096)
def sensor_in_file_name(name: str) -> str:
    """Such as "gyro" or "total acc", or "". Only the last that is named counts, as the others may be the clip's."""
    if _OTHER_MOTION.fullmatch(name.lower()):
        return name.lower()
    if not re.search("acc|gyr|mag|ang|rot", name, re.IGNORECASE):  # most are not, and respelling takes time
        return ""
    return ["", *_VARIETY.findall(_respelled(name))][-1]


def sensor_rank(name: str) -> int:
    """0 for an accelerometer, 1 for a gyroscope, 2 for a magnetometer and 3 for anything else."""
    named = [SENSOR_NAMES.index(word) for word in sensor_in_file_name(name).split() if word in SENSOR_NAMES]
    return named[0] if named else len(SENSORS)
