"""TensorBoard logs, a point for each epoch."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fastfusion import files

_TAGS = {
    "loss": "train/loss",
    "top1": "train/top1",
    "lr": "train/lr",
    "validation_loss": "validation/loss",
    "validation_top1": "validation/top1",
}


class EventLog:
    """Writes in the caller's thread, unlike SummaryWriter, so that a full disk is reported where it can be handled."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.out.tfevents.fastfusion"

    def start(self, history: list[dict[str, float]]) -> None:
        """Begins the file anew, which drops the epochs that a resumed run is about to repeat."""
        with files.writing(self._path):
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_bytes(b"")
        self._began = time.time() - (history[-1]["seconds"] if history else 0)
        self._append(Event(wall_time=self._began, file_version="brain.Event:2"))
        for row in history:
            self.add(row)

    def add(self, row: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=row[key]) for key, tag in _TAGS.items() if key in row]
        self._append(
            Event(wall_time=self._began + row["seconds"], step=int(row["epoch"]), summary=Summary(value=values))
        )

    def _append(self, event: Event) -> None:
        with files.writing(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
