"""Small files in each format."""

import numpy as np

from fastfusion import layouts

FIRST_BODY_ID = 72057594037931100  # neighbours of this are equal as floats


def ntu_pose(random, size=1.0, wide=False):
    shape = [1.0, 0.3, 0.1] if wide else [0.2, 1.0, 0.1]
    pose = random.uniform(-size, size, (25, 3)) * shape + [0, 0, 3]
    pose[12:20, 1] = -np.abs(pose[12:20, 1])  # the legs
    return pose.astype(np.float32)


def ntu_text(frames):
    """`frames` holds a dict from body number to pose for each frame."""
    lines = [str(len(frames))]
    for bodies in frames:
        lines.append(str(len(bodies)))
        for body, pose in bodies.items():
            lines += [f"{FIRST_BODY_ID + body} 0 1 1 1 1 0 0.02 -7.1E-05 2", "25"]
            lines += [" ".join(map(str, joint)).upper().replace("NAN", "NaN") + " 2 1 9 5 0 0 0 0 2" for joint in pose]
    return "\n".join(lines) + "\n"


def person(seed=0, frames=6, layout=layouts.COCO17, channels="xy"):
    """[T,V,C] in pixels, standing, with y down. Every value is exact in two decimals and in float32."""
    random = np.random.default_rng(seed)
    pose = random.uniform([280, 150, -30], [360, 250, 30], (layout.joints, 3))
    pose[list(layout.parts[3] + layout.parts[4]), 1] += 150
    points = pose + random.normal(0, 6, (frames, layout.joints, 3))
    values = np.dstack([points, random.choice([0.5, 0.75, 1], (frames, layout.joints))])
    return (np.round(values[..., ["xyzc".index(channel) for channel in channels]] * 4) / 4).astype(np.float32)


def csv_text(rows, header=None, delimiter=","):
    rows = rows.reshape(len(rows), -1).tolist() if isinstance(rows, np.ndarray) else rows
    return "".join(delimiter.join(map(str, row)) + "\n" for row in ([header] if header else []) + list(rows))


def column_names(joints=17, channels=("x", "y"), pattern="{channel}{joint}"):
    joints = range(joints) if isinstance(joints, int) else joints
    return [pattern.format(joint=joint, channel=channel) for joint in joints for channel in channels]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        with path.open("wb") as file:
            np.save(file, content)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def class_folders(root, clips=5, classes=("sit", "wave"), **options):
    for number, label in enumerate(classes):
        for clip in range(clips):
            write(root / label / f"clip{clip}.npy", person(100 * number + clip, **options))
    return root


def same_clips(a, b):
    stores = [(x, y) for x, y in [(a.skeleton, b.skeleton), (a.inertial, b.inertial)] if x is not None or y is not None]
    same = all(np.array_equal(x.values, y.values) and np.array_equal(x.frames, y.frames) for x, y in stores)
    return same and a.format == b.format and np.array_equal(a.labels, b.labels)
