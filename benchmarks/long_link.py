"""A POC whose one site reaches the server through a delaying proxy: python -m benchmarks.long_link"""

from __future__ import annotations

import os
import re
import socket
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe

from nvflare_tensor_stream import enable_streaming
from nvflare_tensor_stream.cli.processes.children import Processes, exit_on_signals

from .driven import DrivenFederation
from .federation_trainer import Model, update
from .harness import RUNS, verdict
from .proxy import Proxy

SITE, MBIT, MIB, ROUNDS = "site-1", 500, 256, 3
LONG_SECONDS = 0.15
# So long that the work at the two ends cannot be mistaken for a round trip.
COUNTING_SECONDS = 0.5
_TRANSFER = re.compile(rf"{SITE} (from|to) server, task train: .* sent in ([\d.]+) s")


class DistantFederation(DrivenFederation):
    def __init__(self, folder: Path, processes: Processes) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        super().__init__(folder, [SITE], port, processes)
        self.proxy = Proxy(port, MBIT)
        file = self.folder / "project.yml"
        project = yaml.safe_load(file.read_text())
        project["participants"][1]["connect_to"] = {"host": "localhost", "port": self.proxy.port}
        file.write_text(yaml.safe_dump(project))


def transfer_seconds(federation: DistantFederation, model: dict[str, int], round_trip: float) -> list[list[float]]:
    """Each round's download and each round's upload, as the site logged them."""
    recipe = FedAvgRecipe(
        name="job",
        min_clients=1,
        num_rounds=ROUNDS,
        model={"class_path": "federation_trainer.Model", "args": model},
        train_script="federation_trainer.py",
        server_expected_format="pytorch",
    )
    folder = Path(tempfile.mkdtemp(dir=federation.folder))
    enable_streaming(recipe).export(str(folder))
    federation.proxy.round_trip = round_trip
    job_id = federation.submit(folder / "job")
    federation.wait(job_id)
    federation.download(job_id, folder / "result")
    saved = torch.load(folder / "result/workspace/app_server/FL_global_model.pt", weights_only=True)["model"]
    for key, value in Model(**model).state_dict().items():
        trained = value + sum(update(SITE, number, key, len(value)) for number in range(ROUNDS))
        torch.testing.assert_close(saved[key], trained)
    found = _TRANSFER.findall((federation.kits[SITE] / job_id / "log.txt").read_text())
    times = [[float(seconds) for word, seconds in found if word == way] for way in ("from", "to")]
    print(f"{model} at {1000 * round_trip:.0f} ms: down {times[0]} s, up {times[1]} s", flush=True)
    return times


def main() -> int:
    os.chdir(Path(__file__).parent)  # NVFlare bundles the trainer by its path from here
    with exit_on_signals(), tempfile.TemporaryDirectory() as name, Processes(Path(name) / "log.txt") as processes:
        processes.share_cores(2)
        federation = DistantFederation(Path(name) / "federation", processes)
        federation.start()
        runs = [[transfer_seconds(federation, {"mib": MIB}, rtt) for rtt in (0, LONG_SECONDS)] for _ in range(RUNS)]
        tiny = transfer_seconds(federation, {"mib": 8, "rows": 1}, COUNTING_SECONDS)
    met = []
    for way, direction in enumerate(("down", "up")):
        for label, rounds in (("the first round", slice(1)), ("later rounds", slice(1, None))):
            near, far = (statistics.median(statistics.median(run[n][way][rounds]) for run in runs) for n in (0, 1))
            claim = f"{direction}, {label}: {MIB / far:.1f} MiB/s at 150 ms over {MIB / near:.1f} at none"
            met.append(verdict(claim, near / far, at_least=0.75))
        trips = max(tiny[way]) / COUNTING_SECONDS
        met.append(verdict(f"{direction}, whole round trips in the {trips:.2f} that 4 KiB took", int(trips), at_most=2))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
