"""`fastfusion inspect`."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fastfusion.cli.options import JsonOption
from fastfusion.cli.output import say, say_json
from fastfusion.errors import InputError
from fastfusion.layouts import Layout
from fastfusion.settings import build, parse_overrides


def inspect(
    path: Annotated[Path, typer.Argument(help="A dataset, or one clip's file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of a recipe's data section, or of its sampling."),
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(help="Draw a clip as the model sees it: a contact sheet (.png) or animation (.gif).")
    ] = None,
    clip: Annotated[str, typer.Option(help="The clip to draw: its name, its class, or its number from 0.")] = "0",
    augment: Annotated[bool, typer.Option("--augment", help="Draw it as in training.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what a dataset holds: clips, classes, splits, lengths, anomalies and copies between the splits."""
    from fastfusion import data
    from fastfusion.data.inspect.summary import summarise
    from fastfusion.data.loading.progress import reading_bar

    table = parse_overrides(text.strip().removeprefix("data.").removeprefix("input.") for text in overrides or ())
    sampling_keys = [field.name for field in dataclasses.fields(data.Sampling) if field.name in table]
    sampling = build(data.Sampling, {key: table.pop(key) for key in sampling_keys})
    with reading_bar() as progress:
        dataset = data.load(path, build(data.LoadOptions, table), progress=progress)
    summary = summarise(dataset)
    if draw:
        from fastfusion.data.inspect.drawing import draw_clip

        if clip in dataset.names:
            index = dataset.names.index(clip)
        elif clip.isdecimal() and int(clip) < len(dataset):
            index = int(clip)
        elif clip in dataset.classes:
            index = dataset.labels.tolist().index(dataset.classes.index(clip))
        else:
            raise InputError(f"{path}: has no clip or class {clip!r}; its clips have names such as {dataset.names[0]}")
        title = f"{dataset.names[index]} ({dataset.classes[dataset.labels[index]]})"
        draw_clip(dataset, index, draw, sampling, (0, 0, index) if augment else None, title)
    if as_json:
        say_json(summary)
        return
    for line in _lines(summary):
        say(line)
    if draw:
        say(f"Wrote {draw}.")


def _lines(summary: Mapping[str, Any]) -> Iterator[str]:
    subjects = f", {summary['subjects']:,} subjects" if summary["subjects"] else ""
    yield f"{summary['clips']:,} clips, {len(summary['classes']):,} classes{subjects} ({summary['kind']})"
    for modality, count in summary["modalities"].items():
        facts = [f"{count:,} clips"]
        if modality == "skeleton":
            facts.append("layout {layout}, channels {channels}, persons {persons}".format(**summary["skeleton"]))
        if modality == "inertial":
            facts.append(f"{summary['inertial_channels']} channels")
        if modality in summary["lengths"]:
            facts.append("length {min:,} to {max:,}, median {median:g}".format(**summary["lengths"][modality]))
        yield f"  {modality}: {', '.join(facts)}"
        if modality == "skeleton" and (layout := Layout.from_dict(summary["layout"])).is_found:
            yield from _tree(layout)
    sides = ", ".join(f"{count:,} {side}" for side, count in summary["splits"].items())
    yield f"Split: {sides}. {summary['split_rule']}"
    yield ""
    yield "".join(f"{side:>7}" for side in summary["splits"]) + "  class"
    for name, counts in summary["class_counts"].items():
        yield "".join(f"{count:>7,}" for count in counts.values()) + f"  {name}"
    yield ""
    yield from summary["notes"]
    anomalies = [f"{name.replace('_', ' ')}: {count:,}" for name, count in summary["anomalies"].items()]
    yield f"Anomalies: {'; '.join(anomalies)}." if anomalies else "No anomalies."
    if copies := summary["duplicates"]:
        copy, original = next(iter(copies.items()))
        yield (
            f"{summary['test_clips_duplicated_in_train']:,} of {summary['splits']['test']:,} test clips are exact "
            f"copies of training clips, such as {copy} of {original}; --json lists them all."
        )
    else:
        yield "No test clip is a copy of a training clip."


def _tree(layout: Layout) -> Iterator[str]:
    """Each part's bones, as parent-joint."""
    names = layout.joint_names or tuple(map(str, range(layout.joints)))
    pairs = ", ".join(f"{names[left]}/{names[right]}" for left, right in layout.mirror) or "none"
    yield f"    centre: {names[layout.centre[0]]}; mirror pairs: {pairs}"
    for part, joints in zip(layout.part_names, layout.parts, strict=True):
        bones = [f"{names[layout.parents[joint]]}-{names[joint]}" for joint in joints if joint not in layout.centre]
        yield f"    {part.replace('_', ' ')}: {', '.join(bones) or 'the centre alone'}"
