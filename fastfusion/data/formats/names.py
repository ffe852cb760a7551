"""What the names of files and columns say."""

import re

# Separate files are set side by side in this order.
SENSORS = (
    r"(user|linear|total)?acc(el|eleration|elerometer)?",
    r"gyr(o|oscope)?|angular|rotationrate",
    r"mag(n|netic|netometer)?",
)
SENSOR_WORD = re.compile("|".join(SENSORS), re.IGNORECASE)
MODALITY_WORDS = {
    "skeleton": re.compile(r"skeletons?|poses?|keypoints|landmarks|joints", re.IGNORECASE),
    "inertial": re.compile(rf"inertial|imu|sensors?|{SENSOR_WORD.pattern}", re.IGNORECASE),
    "rgb": re.compile(r"rgb|colou?r|videos?", re.IGNORECASE),
}


def words(name: str) -> list[str]:
    """A column's or file's name as lower-case words and numbers: "leftWrist_X (px)" gives left, wrist, x."""
    name = re.sub(r"\(.*?\)|\[[^0-9].*?\]", " ", name[:200])
    return re.findall(r"[^\W\d_]+|[0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def sensor_rank(name: str) -> int:
    """0 for an accelerometer, 1 for a gyroscope, 2 for a magnetometer and 3 for anything else."""
    for word in reversed(words(name)):
        for rank, pattern in enumerate(SENSORS):
            if re.fullmatch(f"({pattern})[xyz]?", word):
                return rank
    return len(SENSORS)
