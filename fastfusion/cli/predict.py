"""`fastfusion predict`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastfusion.cli.options import DeviceOption, JsonOption, PrecisionOption
from fastfusion.cli.output import say, say_json
from fastfusion.errors import InputError
from fastfusion.files import printable

if TYPE_CHECKING:
    from fastfusion.training import Prediction, Predictor, SlidingWindow, Span

NamedClips = list[tuple[str, Any]]


def predict(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    files: Annotated[list[str] | None, typer.Argument(help="Raw files or folders of frames, a clip each.")] = None,
    parts: Annotated[
        list[str] | None,
        typer.Option("--clip", metavar="MODALITY=FILE", help="A file of one clip with several. Repeatable."),
    ] = None,
    others: Annotated[
        list[Path] | None, typer.Option("--with", metavar="RUN", help="Another run for an ensemble. Repeatable.")
    ] = None,
    sliding: Annotated[bool, typer.Option("--sliding", help="Label long recordings window by window.")] = False,
    window: Annotated[
        str | None, typer.Option(help="Seconds, such as 1.5s, or frames. Default: a typical training clip.")
    ] = None,
    stride: Annotated[str | None, typer.Option(help="Seconds or frames. Default: a quarter window.")] = None,
    fps: Annotated[
        float | None, typer.Option(help="The rate of files without a time column. Default: the run's, or 30.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="No label below this confidence. Default: 0.5, or a timeline run's own.")
    ] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Label raw clips, or find the actions in long recordings."""
    clips: NamedClips = [(file, Path(file)) for file in files or []]
    if parts:
        clips.append((parts[0].partition("=")[2], _one_clip(parts)))
    if not clips:
        raise InputError("nothing to predict: give files, or --clip MODALITY=FILE")

    from fastfusion import training

    predictor = training.Predictor(run, *(others or []), device=device, precision=precision)
    given: dict[str, Any] = {"window": window, "stride": stride, "fps": fps, "threshold": threshold}
    given = {name: value for name, value in given.items() if value is not None}
    if sliding or given or predictor.tasks[0].timeline:
        _label_recordings(training.SlidingWindow(predictor, **given), clips, as_json)
    else:
        _label_clips(predictor, clips, as_json)


def _one_clip(parts: list[str]) -> dict[str, Path | list[Path]]:
    clip: dict[str, list[Path]] = {}
    for part in parts:
        modality, _, file = part.partition("=")
        if not file:
            raise InputError(f"--clip {part}: give a modality and a file, as in --clip skeleton=wave.npy")
        if modality in clip and modality != "inertial":  # a phone writes a file for each sensor
            raise InputError(f"--clip {part}: the clip already has a {modality} file")
        clip.setdefault(modality, []).append(Path(file))
    return {modality: paths if len(paths) > 1 else paths[0] for modality, paths in clip.items()}


def _label_clips(predictor: "Predictor", clips: NamedClips, as_json: bool) -> None:
    named = list(zip((name for name, _ in clips), predictor.predict_many([clip for _, clip in clips]), strict=True))
    if as_json:
        say_json([_row(name, prediction) for name, prediction in named])
    for name, p in () if as_json else named:
        say(f"{name}: no label: {p.reason}" if p.reason else f"{name}: {p.label} ({p.confidence:.1%})")
    _say_notes(predictor.notes)


def _label_recordings(slider: "SlidingWindow", recordings: NamedClips, as_json: bool) -> None:
    from fastfusion.inference.classifier import without_label
    from fastfusion.inference.streaming import merge_spans

    scanned = []
    for name, recording in recordings:
        scanned.append((name, slider.scan(recording)))
        _say_notes(f"{name}: {note}" if len(recordings) > 1 else note for note in slider.notes)
    if as_json:
        say_json([_row(name, span) for name, spans in scanned for span in spans])
    for name, spans in () if as_json else scanned:
        say(f"{name}:")
        if slider.predictor.tasks[0].timeline:
            for span in spans:
                what = f"no label: {span.reason}" if span.reason else f"{span.label} ({span.confidence:.1%})"
                say(f"  {span.start:7.2f} s to {span.end:7.2f} s  {what}")
            if not spans:
                say("  No action was found.")
            continue
        for span in merge_spans(spans):
            say(f"  {span.start:7.2f} s to {span.end:7.2f} s  {span.label} ({span.confidence:.1%})")
        if summary := without_label([span.reason for span in spans], "window"):
            say(f"  {summary}")


def _row(name: str, result: "Prediction | Span") -> dict[str, Any]:
    return {"file": name} | {key: value for key, value in vars(result).items() if key != "reason" or value}


def _say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(printable(note), file=sys.stderr)
