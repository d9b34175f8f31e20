"""Workspaces for the report's tests, written with the real journal and TensorBoard's own writer."""

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from nvflare_tensor_stream.journal import JOURNAL_NAME, Ended, Journal, Metrics, Started, Transfer

START = 1_700_000_000.0
ROUND_SECONDS = 100


def scalar(tag, value, step=0, wall_time=START):
    return Event(wall_time=wall_time, step=step, summary=Summary(value=[Summary.Value(tag=tag, simple_value=value)]))


def write_events(folder, events, name="events.out.tfevents.1.host"):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("wb") as file:
        writer = RecordWriter(file)
        for event in [Event(wall_time=START, file_version="brain.Event:2"), *events]:
            writer.write(event.SerializeToString())
    return folder / name


def transfer(site, number, direction, *, task="train", wire=1000, seconds=1.0, error=0.0):
    began = START + ROUND_SECONDS * (number or 0) + (50 if direction == "up" else 0)
    return Transfer(began + seconds, site, task, number, direction, 4000, wire, 0, seconds, 0, error, 5 << 20, 9 << 20)


def write_journal(folder, records):
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder / JOURNAL_NAME)
    for record in records:
        journal.add(record)
    return journal


def simulated(workspace, sites=("site-1", "site-2"), rounds=3, metric="accuracy", error=0.1, end="finished"):
    """The nth site takes n seconds a transfer, and reports `round / 10 + n / 100`."""
    records = [Started(START, "mxfp4" if error else "raw")]
    for number in range(rounds):
        for n, site in enumerate(sites, 1):
            wire = 1000 if error else 4000
            records += [transfer(site, number, way, wire=wire, seconds=n, error=error) for way in ("down", "up")]
            records.append(Metrics(records[-1].time, site, "train", number, {metric: number / 10 + n / 100}))
    if end:
        records.append(Ended(START + rounds * ROUND_SECONDS, end))
    return write_journal(workspace / "server" / "simulate_job", records)
