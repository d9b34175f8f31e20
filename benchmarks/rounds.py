"""The reference workload, ours beside NVFlare's in one run: python -m benchmarks.rounds [PART ...]"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from .harness import RUNS, Result, main, measure, median_of, verdict
from .plot import PEER, draw
from .workload import Case, record

PLOT = Path("workspace/benchmark.png")
GIGABIT = 1000
ORDINARY = {"mib": 256, "mbit": GIGABIT}
SLOW = {"mib": 128, "mbit": 100}
LOSSY = ("mxfp4", "compact")
_APART = True, False

_settings = argparse.Namespace(runs=RUNS, replay=Path("workspace/replay"))  # the command line can change them
_results: defaultdict[Case, list[Result]] = defaultdict(list)


def compare(*cases: Case, runs: int | None = None) -> list[Result]:
    """The median of each case's runs. The cases take turns, so that a slow spell of the machine hits them alike."""
    runs = runs or _settings.runs
    for run in range(runs):
        for case in cases:
            if len(_results[case]) == run:
                _results[case].append(measure(case))
    medians = [median_of(_results[case]) for case in cases]
    for case, median in zip(cases, medians, strict=True) if runs > 1 else ():
        print(f"MEDIAN {case}: {median}", flush=True)
    return medians


def once(variant: str, **changes: object) -> Result:
    """For bytes, error and memory, which repeat. A case that was compared gives its median."""
    return compare(Case(variant, **changes), runs=1)[0]


def _replayed(**changes: object) -> dict[str, object]:
    """Returns the settings of a case whose updates are those of real fine-tuning. It records them if need be."""
    record(folder := _settings.replay.resolve())
    return {"replay": folder, **changes}


def _speedups(settings: dict[str, object], *cases: dict[str, object]) -> list[float]:
    """Returns how many times as fast as tuned NVFlare each case is. Each is the recipe, unless it says otherwise.

    On a slow link NVFlare's rounds only wait, so one short run of it is enough.
    """
    ours = [Case(**{"variant": "lossless", "disk": True, **settings, **case}) for case in cases]
    if 0 < settings.get("mbit", 0) < GIGABIT:
        tuned, results = once("tuned", rounds=3, **settings), compare(*ours)
    else:
        tuned, *results = compare(Case("tuned", **settings), *ours)
    return [tuned.seconds / result.seconds for result in results]


def default() -> list[bool]:
    """The default codec on real links."""
    recipe, line = _speedups(_replayed(**ORDINARY), {}, {"disk": False})
    (on_noise,), (narrow,) = _speedups(ORDINARY, {}), _speedups(_replayed(mib=256, mbit=200, dtype="bfloat16"), {})
    return [
        verdict("real fp32 updates at 1 Gbit/s, times as fast as tuned", recipe, at_least=3),
        verdict("the same with the one line", line, at_least=1.6),
        verdict("noise at 1 Gbit/s, times as fast as tuned", on_noise, at_least=2.2),
        verdict("real bf16 updates at 200 Mbit/s, times as fast as tuned", narrow, at_least=7),
        *_client_disk("lossless", once("lossless", disk=True, **_replayed(**ORDINARY))),
    ]


def loopback() -> list[bool]:
    coded, raw, line = _speedups(_replayed(mib=256), {}, {"variant": "raw"}, {"variant": "raw", "disk": False})
    sent = once("raw", **_replayed(mib=256))
    return [
        verdict("real updates on loopback, times as fast as tuned", coded, at_least=1.5),
        verdict("the same with raw", raw, at_least=2),
        verdict("the same with raw and the one line", line, at_least=2),
        verdict("raw, bytes over the tensors', down to two sites and back", sent.mib / (4 * 256), at_most=1.01),
        verdict("raw, reported bytes off the kernel's by", abs(sent.reported_mib / sent.mib - 1), at_most=0.02),
    ]


def lossy() -> list[bool]:
    """The lossy codecs on a slow link."""
    mx, dense = _speedups(SLOW, *({"variant": codec} for codec in LOSSY))
    (real,), replayed = _speedups(_replayed(**SLOW), {"variant": "compact"}), _replayed(disk=True, **SLOW)
    share = once("compact", disk=True, **SLOW).later_share
    return [
        verdict("mxfp4 at 100 Mbit/s, times as fast as tuned", mx, at_least=13),
        verdict("compact on noise, the same", dense, at_least=30),
        verdict("compact on real updates, the same", real, at_least=40),
        verdict("compact on noise, bytes over the tensors' after the first round", share, at_most=0.055),
        *_client_disk("compact on real updates", once("compact", **replayed)),
    ]


def external() -> list[bool]:
    """Each trainer is a process of its own. Loopback's counter takes in the socket to it."""
    exact, within = compare(*(Case("lossless", **_replayed(disk=True, external=out, **ORDINARY)) for out in _APART))
    tuned = once("tuned", mbit=GIGABIT, external=True)
    ours, inside = compare(*(Case("mxfp4", mbit=GIGABIT, disk=True, external=apart) for apart in _APART))
    near, raw = once("tuned", external=True), once("raw", external=True)
    return [
        verdict(
            "lossless, a round over that with the trainer in process", exact.seconds / within.seconds, at_most=1.15
        ),
        verdict("mxfp4, the same", ours.seconds / inside.seconds, at_most=1.15),
        verdict("mxfp4 on disk at 1 Gbit/s, times as fast as tuned", tuned.seconds / ours.seconds, at_least=3.5),
        verdict("mxfp4, bytes over tuned's", ours.mib / tuned.mib, at_most=0.14),
        verdict("the job process's MiB", max(ours.client_mib, raw.client_mib), at_most=350),
        verdict("mxfp4, a site's memory over tuned's", ours.site_mib / tuned.site_mib, at_most=0.8),
        verdict("raw, a site's memory over tuned's", raw.site_mib / near.site_mib, at_most=0.8),
    ]


def own_model() -> list[bool]:
    """Each trainer runs in the job process, and loads the task into a model of its own."""
    tuned, raw = (once(variant, own_model=True) for variant in ("tuned", "raw"))
    print(f"raw is {tuned.seconds / raw.seconds:.2f} times as fast as tuned")
    return [verdict("raw, a site's MiB beyond the trainer's model", raw.client_mib - Case.mib, at_most=350)]


def sampled() -> list[bool]:
    shares = {codec: once(codec, mib=32, clients=4, sampled=2, rounds=30).later_share for codec in LOSSY}
    return [
        verdict(f"{codec} with 2 of 4 sites sampled, bytes over the tensors'", shares[codec], at_most=most)
        for codec, most in (("mxfp4", 0.22), ("compact", 0.11))
    ]


def small() -> list[bool]:
    plain, tuned, ours = compare(*(Case(variant, mib=11, rounds=6) for variant in ("plain", "tuned", "lossless")))
    print(f"lossless with an 11 MiB model is {tuned.seconds / ours.seconds:.1f} times as fast as tuned")
    return [verdict("lossless with 11 MiB, times as fast as plain", plain.seconds / ours.seconds, at_least=3)]


def others() -> list[bool]:
    """NVFlare's own ways to stream and to quantise, one run of each."""
    streamers, half, raw = once("streamers"), once("float16", mbit=GIGABIT), once("raw")
    mx = once("mxfp4", mbit=GIGABIT)
    return [
        verdict("raw, times as fast as NVFlare's streamers", streamers.seconds / raw.seconds, at_least=4.5),
        verdict("mxfp4 at 1 Gbit/s, times as fast as float16", half.seconds / mx.seconds, at_least=2),
    ]


def clients() -> list[bool]:
    growth = once("raw", clients=8, rounds=3).server_mib / once("raw").server_mib
    results = {codec: once(codec, clients=8, rounds=3, disk=True) for codec in ("lossless", *LOSSY)}
    verdicts = [verdict("raw, server memory with 8 clients over that with 2", growth, at_most=1.15)]
    for codec, result in results.items():
        verdicts.append(verdict(f"{codec} on disk, server MiB with 8 clients", result.server_mib, at_most=350))
        verdicts += _client_disk(f"{codec} on disk with 8 clients", result)
    claim = "mxfp4 on disk, models that the server writes for 8 sites"
    return [*verdicts, verdict(claim, results["mxfp4"].server_written, at_most=4.6)]


def _client_disk(label: str, result: Result) -> list[bool]:
    """A site keeps its copy of the model, and the step that it has fetched ahead, which is smaller than a model."""
    return [
        verdict(f"{label}, models that a client writes in a round", result.client_written, at_most=2.05),
        verdict(f"{label}, most models in a client's working folder", result.client_kept, at_most=2.05),
    ]


def plot() -> list[bool]:
    """Draws the rounds with real updates. After the parts `default` and `lossy`, it needs only one more run."""
    ordinary, slow = _replayed(**ORDINARY), _replayed(**SLOW)
    exact = {PEER: once("tuned", **ordinary), "The one line": once("lossless", **ordinary)}
    exact["The recipe"] = once("lossless", disk=True, **ordinary)
    packed = {PEER: once("tuned", rounds=3, **slow)} | {codec: once(codec, disk=True, **slow) for codec in LOSSY}
    panels = {
        "Seconds an exact round: 256 MiB at 1 Gbit/s": {label: each.seconds for label, each in exact.items()},
        "Server memory for that round, MiB": {label: each.server_mib for label, each in exact.items()},
        "Seconds a lossy round: 128 MiB at 100 Mbit/s": {label: each.seconds for label, each in packed.items()},
        "MiB sent in that round": {label: each.mib for label, each in packed.items()},
    }
    draw(PLOT, panels)
    print(f"drew {PLOT}")
    return []


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(text)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--runs", type=_positive, metavar="N", help=f"a time is the median of this many ({RUNS})")
    flags.add_argument("--replay", type=Path, metavar="DIR", help=f"keeps the recorded updates ({_settings.replay})")
    parts = default, loopback, lossy, external, own_model, sampled, small, others, clients, plot
    sys.exit(main(__doc__, *parts, flags=flags, settings=_settings))
