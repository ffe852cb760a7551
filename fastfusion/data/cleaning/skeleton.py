"""The steps from a recorded skeleton to a stored clip."""

import dataclasses

import numpy as np

from fastfusion.data.cleaning.actors import Body, find_bodies, size_of
from fastfusion.data.cleaning.find_layout import are_names
from fastfusion.data.cleaning.steps import Draft, Step
from fastfusion.data.cleaning.timing import KeepTime
from fastfusion.data.cleaning.wild_joints import Known, describe_wild_joints
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import NoBodyError, Recording
from fastfusion.errors import InputError
from fastfusion.layouts import BUILT_IN, Layout

BODY_SIZE = 0.5  # the RMS distance of a standing adult's joints from their mean, in metres
_ADULT_REACH = 1.0  # and the largest such distance
_OTHER_UNIT = 20  # times larger or smaller than an adult


def skeleton_steps(form: ClipFormat) -> list[Step]:
    steps = [TakeChannels(form), FindActors(form), FillGaps(form), StandardiseAxes(form)]
    if form.rescale or form.channels == "xyz":
        steps.append(Rescale(form))
    return [*steps, KeepTime(form)] if form.frame_rate else steps


class TakeChannels(Step):
    def describe(self) -> str:
        layout, channels = self.format.body, ", ".join(self.format.channels).replace("c", "confidence")
        order = ", ".join(layout.joint_names) or "in the order of the training files"
        return f"Record the {layout.joints} joints of the layout {layout.name} ({order}), with the channels {channels}."

    def apply(self, draft: Draft) -> None:
        unnamed, draft.recording = draft.recording.channels is None, fit_skeleton(draft.recording, self.format)
        if unnamed and self.format.channels in ("xyz", "xyc"):
            _check_third_channel(draft.recording, self.format)


class FindActors(Step):
    @property
    def _known(self) -> Known:
        # In metres the reach is known. Otherwise a skeleton that the tracker has crumpled makes its limbs look wild.
        in_metres = self.format.channels == "xyz" and not self.format.rescale
        return Known(self.format.body.centre, _ADULT_REACH if in_metres else 0)

    def describe(self) -> str:
        form = self.format
        unsure = f", or if its confidence is below {form.confidence_threshold:g}" if "c" in form.channels else ""
        return (
            f"A joint is missing if it is NaN, or 0 or -1 on every axis{unsure}. "
            f"{describe_wild_joints(self._known)} A person is absent from a frame in "
            f"which all their joints are missing. Keep at most {form.persons} person(s): "
            + ("the most active, in that order." if form.rank_bodies else "the first, so list the actors first.")
        )

    def apply(self, draft: Draft) -> None:
        form, recording = self.format, draft.recording
        draft.bodies, left_out = find_bodies(
            recording, form.confidence_threshold, form.persons, rank=form.rank_bodies, known=self._known
        )
        if not draft.bodies:
            raise NoBodyError(f"{recording.origin}: no body is seen in any frame")
        draft.anomalies.update(left_out)


class FillGaps(Step):
    def describe(self) -> str:
        return (
            "Drop frames with nobody in them at the end; in earlier ones, the first person's joints count as missing. "
            "Interpolate missing joints linearly over time, with a confidence of 0. A joint that is never seen takes "
            "the place of its nearest ancestor that is. An absent person is zero."
        )

    def apply(self, draft: Draft) -> None:
        first, *others = bodies = draft.bodies
        if not others and len(first.frames) == first.frames[-1] + 1 and not first.missing.any():  # most clips
            draft.values = np.array(first.poses[None], np.float32, order="C")
            draft.check_magnitude()
            return
        # Empty frames at the end are padding. Filling in the earlier ones keeps the other modalities in step.
        nobody = np.ones(max(body.frames[-1] for body in bodies) + 1, bool)
        for body in bodies:
            nobody[body.frames] = False
        draft.values = np.zeros((len(bodies), len(nobody), *bodies[0].poses.shape[1:]), np.float32)
        for person, body in enumerate(bodies):
            draft.values[person, body.frames] = body.poses
            extra_frames = np.flatnonzero(nobody) if person == 0 else np.empty(0, int)
            if len(extra_frames) or body.missing.any():
                _fill(draft.values[person], body, extra_frames, self.format.body)
            draft.anomalies["missing_joints"] += int(np.count_nonzero(body.missing))
        draft.anomalies["empty_frames"] += int(np.count_nonzero(nobody))
        draft.check_magnitude()


class StandardiseAxes(Step):
    def describe(self) -> str:
        form, text = self.format, ""
        if form.full_confidence != 1:
            text += f"The confidence is in percent: divide it by {form.full_confidence:g}. "
        if form.image_size:
            text += "Multiply x and any z by the image's width, {}, and y by its height, {}. ".format(*form.image_size)
        return text + ("Negate y, so that it points up." if form.y_down else "Leave y as it is: it must point up.")

    def apply(self, draft: Draft) -> None:
        form, actor = self.format, draft.bodies[0].glimpses
        if form.full_confidence != 1:
            draft.values[..., -1] /= form.full_confidence
        if form.image_size:
            if actor.size > 5:
                origin = draft.recording.origin
                raise InputError(f"{origin}: is not in shares of the image's sides, so data.image_size does not apply")
            draft.values[..., : form.axes] *= np.resize(form.image_size, form.axes).astype(np.float32)
        if form.y_down:
            draft.values[..., 1] = 0 - draft.values[..., 1]
        draft.anomalies["upside_down_clips"] += actor.stands_along_y(form.body, 1 if form.y_down else -1)


class Rescale(Step):
    """Every clip, or for a benchmark in metres only a clip that is plainly in another unit."""

    def describe(self) -> str:
        bounds = f"{BODY_SIZE / _OTHER_UNIT:g} and {BODY_SIZE * _OTHER_UNIT:g}"
        return (
            ("Multiply" if self.format.rescale else f"Give metres. Only if the size is not between {bounds}, multiply")
            + f" all coordinates by {BODY_SIZE} / size. The size is the root mean square, over the first person's "
            "frames and joints, of a joint's distance from the mean of that frame's joints."
        )

    def apply(self, draft: Draft) -> None:
        actor, coordinates = draft.bodies[0], draft.values[..., : self.format.axes]
        if not self.format.rescale:
            if BODY_SIZE / _OTHER_UNIT < actor.glimpses.size < BODY_SIZE * _OTHER_UNIT:
                return
            draft.anomalies["clips_not_in_metres"] += 1
        size = np.float64(size_of(coordinates[0, actor.frames]))
        if not size > 1e-9:
            raise NoBodyError(f"{draft.recording.origin}: no body is seen in any frame, only a single point")
        coordinates *= BODY_SIZE / size


def fit_skeleton(recording: Recording, clip_format: ClipFormat) -> Recording:
    """The recording with the format's joints and channels. Refuses one that lacks them."""
    if clip_format.layout is None:
        raise InputError(f"{recording.origin}: is a skeleton, and the format in use has none")
    return in_order_of(clip_format.layout, recording).with_channels(clip_format.channels)


def in_order_of(layout: Layout, recording: Recording) -> Recording:
    """Takes the layout's joints by name if the recording has all the names, and otherwise by position."""
    held, wanted = (recording.layout or recording).joint_names, layout.joint_names
    if wanted and held != wanted and set(wanted) <= set(held):
        values = recording.values[:, :, [held.index(name) for name in wanted]]
        return dataclasses.replace(recording, values=values, layout=layout, joint_names=wanted)
    if (joints := recording.values.shape[2]) != layout.joints:
        raise InputError(f"{recording.origin}: has {joints} joints, but the layout {layout.name} has {layout.joints}")
    if recording.layout not in (None, layout) and layout.name in BUILT_IN:
        raise InputError(f"{recording.origin}: names the joints of another layout than {layout.name}")
    if layout.is_found and wanted and held != wanted and are_names(held):
        lacking = next(name for name in wanted if name not in held)
        raise InputError(f"{recording.origin}: has no joint named {lacking}, unlike the other files")
    return recording


def _check_third_channel(recording: Recording, clip_format: ClipFormat) -> None:
    """Catches depth given for confidence, and the reverse, where the values leave no doubt."""
    points = recording.values.reshape(-1, 3)
    if clip_format.channels == "xyz" and np.abs(points[:, 2] - 0.7).max() > 2 and np.isfinite(points).all():
        return  # plainly depth
    points = points[np.isfinite(points).all(1) & points.any(1) & (points != -1).any(1)].astype(np.float64)
    if not len(points):
        return
    third, full = points[:, 2], clip_format.full_confidence
    if clip_format.channels == "xyc":
        if ((third > 5 * full) | ((third < -0.1 * full) & (third != -1))).mean() > 0.2:
            raise InputError(f"{recording.origin}: the third channel must be confidence, from 0 to {full:g}")
    elif not clip_format.shallow_depth and np.abs(third - 0.7).max() <= 0.8:
        low, high = np.quantile(points[:, :2], [0.1, 0.9], axis=0)
        if (high - low).max() > 25:  # pixels
            raise InputError(f"{recording.origin}: the third channel must be depth, but looks like confidence")


def _fill(poses: np.ndarray, body: Body, extra_frames: np.ndarray, layout: Layout) -> None:
    """Interpolates missing joints over time, in place, and gives them a confidence of 0."""
    frames = np.concatenate([body.frames, extra_frames])
    missing = np.concatenate([body.missing, np.ones((len(extra_frames), layout.joints), bool)])
    ever_seen = np.any(~missing, axis=0)
    for joint in np.flatnonzero(missing.any(0)):
        gaps, known = frames[missing[:, joint]], frames[~missing[:, joint]]
        poses[gaps, joint] = 0
        for axis in range(body.axes if len(known) else 0):
            poses[gaps, joint, axis] = np.interp(gaps, known, poses[known, joint, axis])
    for joint in np.flatnonzero(~ever_seen):
        ancestor = int(joint)
        for _ in range(layout.joints):
            ancestor = ancestor if ever_seen[ancestor] else layout.parents[ancestor]
        stand_ins = [ancestor] if ever_seen[ancestor] else ever_seen
        poses[frames, joint, : body.axes] = poses[frames][:, stand_ins, : body.axes].mean(1)
