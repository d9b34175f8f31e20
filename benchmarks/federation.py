"""Runs a provisioned federation with each site in a network namespace and a folder of its own, and one link slowed.

Needs Linux, iproute2 and util-linux, and either root or unprivileged user namespaces. The machine's own network is
not touched: the server's namespace is a new one too.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import yaml
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat
from nvflare.lighter.utils import update_storage_locations

from nvflare_tensor_stream import enable_streaming
from nvflare_tensor_stream.cli.following.logs import parse_entries
from nvflare_tensor_stream.cli.processes.children import Processes, exit_on_signals
from nvflare_tensor_stream.options import CODECS
from nvflare_tensor_stream.reporting.summary import load_summary

from .driven import DrivenFederation
from .federation_trainer import LAYER_MIB, Model, update

FAST, SLOW = SITES = ("site-1", "site-2")
SERVER_ADDRESS = "10.77.0.1"
INSIDE = "TENSOR_STREAM_BENCHMARK_NAMESPACE"


def shell(command: str, *prefix: str) -> str:
    return subprocess.run([*prefix, *command.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def build_network(stack: ExitStack, mbit: int) -> dict[str, list[str]]:
    """Gives each site a link to this namespace. Returns the words that run a command at that site."""
    shell("ip link set lo up")
    shell(f"ip address add {SERVER_ADDRESS}/32 dev lo")
    entrances = {}
    for number, site in enumerate(SITES, 1):
        # The namespace lasts as long as this process, which ends when its input closes.
        holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        there = entrances[site] = ["nsenter", "--target", str(holder.pid), "--net"]
        shell(f"ip link add {site} type veth peer name uplink netns {holder.pid}")
        for device, host, prefix in ((site, 1, []), ("uplink", 2, there)):
            shell(f"ip address add 10.77.{number}.{host}/24 dev {device}", *prefix)
            shell(f"ip link set {device} up", *prefix)
            if site == SLOW:
                shell(f"tc qdisc add dev {device} root tbf rate {mbit}mbit burst 256kb latency 50ms", *prefix)
        shell("ip link set lo up", *there)
        shell(f"ip route add default via 10.77.{number}.1", *there)
    return entrances


def link_bytes(site: str) -> int:
    counters = json.loads(shell(f"ip -json -stats link show {site}"))[0]["stats64"]
    return counters["rx"]["bytes"] + counters["tx"]["bytes"]


class SeparatedFederation(DrivenFederation):
    """Provisioned as for production, with each kit then moved to its site's own folder."""

    def __init__(self, folder: Path, scheme: str, entrances: dict[str, list[str]], processes: Processes) -> None:
        super().__init__(folder, SITES, 8002, processes)
        self.scheme, self.entrances = scheme, entrances

    def _provision(self) -> None:
        file = self.folder / "project.yml"
        project = yaml.safe_load(file.read_text())
        project["participants"][0].update(name="server", default_host=SERVER_ADDRESS)
        if self.scheme != "default":
            static_files = next(entry for entry in project["builders"] if entry["path"].endswith("StaticFileBuilder"))
            static_files["args"]["scheme"] = self.scheme
        file.write_text(yaml.safe_dump(project))
        self._nvflare("provision", "-p", str(file), "-w", str(self.folder / "provisioned"))
        kits = self.folder / "provisioned" / project["name"] / "prod_00"
        self.admin_kit = kits / self.admin_kit.name
        for name in self.kits:
            (self.folder / name / "tmp").mkdir(parents=True)
            self.kits[name] = (kits / name).rename(self.folder / name / "kit")
        update_storage_locations(str(self.kits["server"] / "local"), str(self.folder / "server"))

    def _site_command(self, name: str) -> list[str]:
        private = ["env", f"TMPDIR={self.folder / name / 'tmp'}"]
        return [*self.entrances.get(name, []), *private, *super()._site_command(name)]

    def scheme_in_use(self) -> str:
        startup = json.loads((self.kits[SLOW] / "startup" / "fed_client.json").read_text())
        return startup["servers"][0]["service"]["scheme"]


def export_job(folder: Path, variant: str, args: argparse.Namespace) -> Path:
    recipe = FedAvgRecipe(
        name=variant,
        min_clients=len(SITES),
        num_rounds=args.rounds,
        model={"class_path": "federation_trainer.Model", "args": {"mib": args.mib}},
        train_script="federation_trainer.py",
        server_expected_format=ExchangeFormat.PYTORCH,
    )
    if variant != "plain":
        enable_streaming(recipe, codec=variant)
    recipe.export(str(folder))
    return folder / variant


def model_error(result: Path, args: argparse.Namespace) -> float:
    """The distance from exact FedAvg, over the distance trained."""
    saved = torch.load(result / "workspace" / "app_server" / "FL_global_model.pt", weights_only=True)["model"]
    lost = trained = 0.0
    for key, first in Model(args.mib).state_dict().items():
        moved = sum(update(site, number, key).double() for site in SITES for number in range(args.rounds)) / len(SITES)
        lost += (saved[key] - first.double() - moved).square().sum().item()
        trained += moved.square().sum().item()
    return (lost / trained) ** 0.5


def measure(federation: SeparatedFederation, variant: str, args: argparse.Namespace) -> list[str]:
    job_id = federation.submit(export_job(federation.folder / "jobs", variant, args))
    before = link_bytes(SLOW)
    if (status := federation.wait(job_id)) != "FINISHED:COMPLETED":
        raise SystemExit(f"{variant} ended as {status}; run again with --keep DIR to read the logs")
    sent = link_bytes(SLOW) - before
    result = federation.folder / f"result-{variant}"
    federation.download(job_id, result)

    log = parse_entries("server", (result / "workspace" / "log.txt").read_text().splitlines())
    marks = [entry.time for entry in log if re.search(r"Round \d+ started|Finished FedAvg", entry.message)]
    seconds = median(end - start for start, end in pairwise(marks[1:]))
    transfers = ["-", "-"]
    if variant != "plain":
        later = [totals.by_site() for number, totals in load_summary(result).rounds.items() if number]
        transfers = [f"{median(sites[site].seconds for sites in later):.1f}" for site in SITES]
    error = model_error(result, args)
    if error > (1e-4 if variant in ("plain", "raw", "zstd") else 0.15):
        raise SystemExit(f"{variant} gave a wrong model: its error is {error:.3g}")
    return [federation.scheme_in_use(), variant, f"{seconds:.1f}", *transfers, f"{sent / 2**20:.0f}", f"{error:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["default", "grpc"], choices=["default", "http", "grpc", "tcp"])
    parser.add_argument("--variants", nargs="+", default=["plain", "raw", "mxfp4"], choices=["plain", *CODECS])
    parser.add_argument("--mib", type=int, default=32, help=f"the model's size, in steps of {LAYER_MIB}")
    parser.add_argument("--mbit", type=int, default=100, help=f"the rate of {SLOW}'s link, each way")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder, and leave it")
    args = parser.parse_args()
    if args.rounds < 2 or args.mib < LAYER_MIB or args.mbit < 1:
        parser.error(f"give at least 2 rounds, {LAYER_MIB} MiB and 1 Mbit/s")
    if os.environ.get(INSIDE) != str(os.getpid()):
        unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
        environment = {**os.environ, INSIDE: str(os.getpid()), "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        os.execvpe("unshare", [*unshare, sys.executable, "-m", __spec__.name, *sys.argv[1:]], environment)

    with exit_on_signals(), ExitStack() as stack:
        folder = args.keep.resolve() if args.keep else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=not args.keep)
        os.chdir(Path(__file__).parent)  # NVFlare bundles the trainer by its path from here
        entrances = build_network(stack, args.mbit)
        print(f"| Scheme | Transfer | Round, s | {FAST}, s | {SLOW}, s | MiB on the slow link | Model error |")
        print("| --- " * 7 + "|")
        for scheme in args.schemes:
            with Processes(folder / f"{scheme}.log") as processes:
                processes.share_cores(len(SITES))
                federation = SeparatedFederation(folder / scheme, scheme, entrances, processes)
                federation.start()
                for variant in args.variants:
                    print(f"| {' | '.join(measure(federation, variant, args))} |", flush=True)


if __name__ == "__main__":
    main()
