"""What `run`, `poc` and `submit` share: their arguments, the workspace and the closing words."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from ...checks import check_job
from ...codecs import COMPACT
from ...errors import TensorStreamError
from ...options import CODECS, Options
from ...reporting.summary import find_journal, load_summary
from ...reporting.table import print_summary
from ...reporting.wording import counted
from ...system.text import printable
from ..following.display import Display
from ..following.watch import Outcome
from ..processes.children import Processes, exit_on_signals
from ..staging.bundled import bundled_jobs
from ..staging.changes import Changes, JobFolder, configure, recording
from ..staging.job import find_job, is_script, stage_job
from ..staging.workspace import Workspace, choose_workspace, claim_workspace, clear_results, find_model, shown
from .arguments import positive


def add_job_arguments(parser: argparse.ArgumentParser, suffix: str, *, remote: bool = False) -> None:
    jobs = ", ".join(bundled_jobs())
    parser.add_argument("job", metavar="JOB", help=f"a bundled job ({jobs}), a job folder, or a folder with a job.py")
    parser.add_argument("--workspace", metavar="DIR", type=Path, help=f"where to work (default: workspace/JOB{suffix})")
    parser.add_argument("--clients", metavar="N", type=positive, help="the number of sites (default: the job's)")
    parser.add_argument("--rounds", metavar="N", type=positive, help="the number of rounds (default: the job's)")
    parser.add_argument(
        "--codec",
        metavar="CODEC",
        type=str.lower,
        choices=CODECS,
        help="one of %(choices)s; also adds streaming to a job that lacks it",
    )
    parser.add_argument("--bits", metavar="BITS", type=float, help=f"use {COMPACT}, with at least BITS a value")
    keeps = f"keep each round in DIR{' on the server' if remote else ''}, and go on from the last one there"
    parser.add_argument("--resume", metavar="DIR", type=_path_on_server if remote else _local_path, help=keeps)
    if not remote:
        parser.add_argument("--data", metavar="DIR", type=_local_path, help="the sites' own data, if the job takes it")
    parser.epilog = "Arguments after -- go to the job's job.py, or set its configs' variables: -- --classes 3"
    parser.set_defaults(job_arguments=[], workspace_suffix=suffix, data=None, remote=remote)


def add_attempts_argument(parser: argparse.ArgumentParser) -> None:
    purpose = "with resume, give up after N submissions in a row that get no further (default: %(default)s)"
    parser.add_argument("--attempts", metavar="N", type=positive, default=5, help=purpose)


def _local_path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _path_on_server(text: str) -> str:
    if not text.startswith(("/", "~")):
        raise argparse.ArgumentTypeError(f"expected an absolute path on the server, not {text!r}")
    return text


def launch(args: argparse.Namespace, execute: Callable[[JobFolder, Workspace, Processes, Display], Outcome]) -> int:
    codec = args.codec or (None if args.bits is None else COMPACT)
    Options.merge([{"codec": codec, "bits": args.bits}])
    source = find_job(args.job)
    root = choose_workspace(args.workspace, source, args.workspace_suffix)
    if args.resume:
        Workspace(root).check_spares(Path(args.resume))
    console = Console()
    with exit_on_signals(), claim_workspace(root) as workspace:
        log = shown(workspace.log)
        with Display(console, source.name) as display, Processes(workspace.log, display.refresh) as processes:
            display.stage = "preparing the job"
            changes = Changes(args.clients, args.rounds, codec, args.bits, args.resume, args.data)
            changes = stage_job(source, workspace, changes, args.job_arguments, processes)
            variables = () if is_script(source) else args.job_arguments
            job = configure(
                workspace.job, changes, source, lambda note: display.say(f"warning: {note}", "yellow"), variables
            )
            clear_results(workspace)
            processes.share_cores(len(job.sites))
            display.rounds = job.rounds
            sizes = {"site": 0 if args.remote else len(job.sites), "round": job.rounds}
            size = ", ".join(counted(number, noun) for noun, number in sizes.items() if number)
            display.say(f"{source.name}{size and ': '}{size}. NVFlare's output goes to {log}")
            with contextlib.nullcontext() if args.remote else recording(job):
                outcome = execute(job, workspace, processes, display)
            watch, cause = outcome.watch, outcome.cause()

        if cause is not None:
            for finding in check_job(job.folder if is_script(source) else source):
                if finding.is_error:
                    display.say(str(finding), "yellow")
            raise TensorStreamError(printable(f"{source.name} failed: {cause} (see {log})"))
        console.print()
        if find_journal(outcome.results):
            print_summary(load_summary(Path(shown(root))), console)
        else:
            display.say(f"{source.name} finished. It does not stream its tensors; try it with --codec lossless.")
        if watch.errors:
            display.say(f"NVFlare logged {counted(watch.errors, 'error')}, first on {watch.first_error}", "yellow")
        _name_models(job, outcome.results, display)
    return 0


def _name_models(job: JobFolder, results: Path, display: Display) -> None:
    """With a stop condition the last saved model is one round past the best, and was never measured."""
    best, last = find_model(results, job.best_model), find_model(results)
    model, folder = (best, "best_model") if best and job.stops_early else (last, "model")
    if best and best != model:
        display.say(f"Best model: {shown(best)}")
    if model and any(model.with_name(folder).glob("*.safetensors")):
        display.say(f"For from_pretrained: {shown(model.with_name(folder))}")
    display.say(f"Model: {shown(model)}" if model else f"Results: {shown(results)}", "bold")
