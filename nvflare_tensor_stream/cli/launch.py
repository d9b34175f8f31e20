"""What `run` and `poc` share: their arguments, the workspace and the closing words."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from ..checks import check_job
from ..codecs import COMPACT
from ..errors import TensorStreamError
from ..options import CODECS, Options
from ..reporting.summary import find_journal, load_summary
from ..reporting.table import print_summary
from ..reporting.wording import counted
from ..system.text import printable
from .bundled import bundled_jobs
from .changes import Changes, JobFolder, configure
from .display import Display
from .job import find_job, is_script, stage_job
from .processes import Processes, exit_on_signals
from .watch import Watch
from .workspace import Workspace, choose_workspace, claim_workspace, clear_results, find_model, shown


@dataclass(frozen=True)
class Outcome:
    watch: Watch
    results: Path  # the server's job folder
    refusal: str | None  # NVFlare's own word that the job failed


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def add_job_arguments(parser: argparse.ArgumentParser, suffix: str) -> None:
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
    parser.add_argument("--bits", metavar="BITS", type=float, help=f"the rate of {COMPACT}, which it implies")
    parser.add_argument("--resume", metavar="DIR", help="keep each round in DIR, and go on from the last one there")
    parser.add_argument("--data", metavar="DIR", help="the sites' own data, for a job that takes it")
    parser.epilog = "Arguments after -- go to the job's job.py, or set its configs' variables: -- --classes 3"
    parser.set_defaults(job_arguments=[], workspace_suffix=suffix)


def launch(args: argparse.Namespace, execute: Callable[[JobFolder, Workspace, Processes, Display], Outcome]) -> int:
    codec = args.codec or (None if args.bits is None else COMPACT)
    Options.merge([{"codec": codec, "bits": args.bits}])
    source = find_job(args.job)
    root = choose_workspace(args.workspace, source, args.workspace_suffix)
    resume = None if args.resume is None else os.path.abspath(os.path.expanduser(args.resume))
    data = None if args.data is None else os.path.abspath(os.path.expanduser(args.data))
    if resume:
        Workspace(root).check_spares(Path(resume))
    console = Console()
    with exit_on_signals(), claim_workspace(root) as workspace:
        log = shown(workspace.log)
        with Display(console, source.name) as display, Processes(workspace.log, display.refresh) as processes:
            display.stage = "preparing the job"
            changes = Changes(args.clients, args.rounds, codec, args.bits, resume, data)
            changes = stage_job(source, workspace, changes, args.job_arguments, processes)
            variables = () if is_script(source) else args.job_arguments
            job = configure(
                workspace.job, changes, source, lambda note: display.say(f"warning: {note}", "yellow"), variables
            )
            clear_results(workspace)
            processes.share_cores(len(job.sites))
            display.rounds = job.rounds
            rounds = f", {counted(job.rounds, 'round')}" if job.rounds else ""
            display.say(f"{source.name}: {counted(len(job.sites), 'site')}{rounds}. NVFlare's output goes to {log}")
            outcome = execute(job, workspace, processes, display)
            watch = outcome.watch
            failed = outcome.refusal is not None or watch.failed()
            cause = (watch.cause() or outcome.refusal or "it ended before its workflow did") if failed else None

        if cause is not None:
            for finding in check_job(job.folder if is_script(source) else source):
                if finding.is_error:
                    display.say(str(finding), "yellow")
            raise TensorStreamError(printable(f"{source.name} failed: {cause} (see {log})"))
        console.print()
        if find_journal(outcome.results):
            print_summary(load_summary(Path(shown(root))), console)
        else:
            display.say(f"{source.name} finished. It does not stream its tensors; try it with --codec raw.")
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
