"""A run's metrics: rows of JSON, and the same for TensorBoard."""

import io
import json
import time
from pathlib import Path

from t2da.files import write_bytes

MetricsRow = dict[str, float]  # "step", and the mean of each metric since the previous row
METRICS_FILE = "metrics.jsonl"


class MetricsLogger:
    """Each write replaces all of a stage's rows, as its checkpoint holds them, so resuming repeats none."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.stages: dict[str, list[MetricsRow]] = {}

    def write_rows(self, stage: str, rows: list[MetricsRow]) -> None:
        self.stages[stage] = list(rows)
        lines = (
            json.dumps({"stage": name, **row}) + "\n" for name in self.stages for row in self.stages[name]
        )
        write_bytes(self.directory / METRICS_FILE, "".join(lines).encode())
        write_bytes(
            self.directory / "tensorboard" / stage / "events.out.tfevents.t2da",
            _serialize_events(stage, rows),
        )


def _serialize_events(stage: str, rows: list[MetricsRow]) -> bytes:
    """One file per stage, since TensorBoard can misorder files written in the same second."""
    from tensorboard.compat.proto.event_pb2 import Event  # acting never needs these
    from tensorboard.summary.writer.record_writer import RecordWriter

    content, now = io.BytesIO(), time.time()
    writer = RecordWriter(content)
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for row in rows:
        event = Event(wall_time=now, step=int(row["step"]))
        for name in sorted(row.keys() - {"step"}):
            event.summary.value.add(tag=f"{stage}/{name}", simple_value=row[name])
        writer.write(event.SerializeToString())
    return content.getvalue()


def read_metrics(directory: Path) -> dict[str, list[MetricsRow]]:
    stages: dict[str, list[MetricsRow]] = {}
    for line in (directory / METRICS_FILE).read_text().splitlines():
        row = json.loads(line)
        stages.setdefault(row.pop("stage"), []).append(row)
    return stages
