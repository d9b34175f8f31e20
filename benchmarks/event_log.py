"""Time and memory to read one tag from a large TensorBoard log: python -m benchmarks.event_log [--gigabytes 1]"""

import argparse
import io
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from nvflare_tensor_stream.data import parse_tensorboard_as_dict
from nvflare_tensor_stream.system.units import size


def write_log(file: Path, nbytes: int, image_bytes: int) -> int:
    """Each step logs `loss`, 99 other scalars, and an image if it has a size. Returns the number of steps."""
    values = [Summary.Value(tag=tag, simple_value=0.5) for tag in ["loss", *(f"norm/layer{n}" for n in range(99))]]
    if image_bytes:
        values.append(Summary.Value(tag="samples", image=Summary.Image(encoded_image_string=bytes(image_bytes))))
    step = io.BytesIO()
    for value in values:
        RecordWriter(step).write(Event(wall_time=1e9, step=1000, summary=Summary(value=[value])).SerializeToString())
    # One step's records are repeated, because TensorBoard's writer would need minutes for a gigabyte.
    records = step.getvalue()
    steps = -(-nbytes // len(records))
    with file.open("wb") as stream:
        stream.writelines(records for _ in range(steps))
    return steps


def peak_bytes() -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def read_log(warm_up: Path, file: Path) -> tuple[int, float, int]:
    parse_tensorboard_as_dict(warm_up, ["loss"])  # pays for the imports
    before, start = peak_bytes(), time.perf_counter()
    frame = parse_tensorboard_as_dict(file, ["loss"])["loss"]
    return len(frame), time.perf_counter() - start, peak_bytes() - before


def read_with_tensorboard(file: Path) -> float:
    """Seconds for its own record reader, which only checks each record."""
    start = time.perf_counter()
    for _ in RawEventFileLoader(str(file)).Load():
        pass
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    nbytes = int(parser.parse_args().gigabytes * 1e9)
    print("| Log | Points read | Seconds | Growth of peak memory |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        warm_up, file = Path(folder, "small.tfevents"), Path(folder, "large.tfevents")
        write_log(warm_up, 1, 0)
        for label, image_bytes in (("100 scalars a step", 0), ("100 scalars and a 256 KiB image a step", 256 << 10)):
            steps = write_log(file, nbytes, image_bytes)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                points, seconds, grown = pool.apply(read_log, (warm_up, file))
            if points != steps:
                raise SystemExit(f"read {points} points of {steps}")
            print(f"| {label} | {points:,} | {seconds:.1f} | {size(grown)} |")
        write_log(file, 10**7, 0)
        ours, theirs = read_log(warm_up, file)[1], read_with_tensorboard(file)
        print(f"\n10 MB of scalars: {ours:.2f} s, and {theirs:.2f} s with TensorBoard's record reader")


if __name__ == "__main__":
    main()
