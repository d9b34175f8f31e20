"""What `run`, `poc` and `submit` share: their arguments, the workspace and the closing words."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from ...checkpoint.kept import kept_models
from ...checks import check_job
from ...codecs import COMPACT
from ...errors import ConfigError, TensorStreamError
from ...options import CODECS, Options
from ...reporting.search import find_journal
from ...reporting.summary import load_summary
from ...reporting.table import print_summary
from ...reporting.wording import counted, rounds_in_words
from ...system import memory
from ...system.text import printable
from ...system.units import size
from ..following.display import Display
from ..following.watch import Outcome
from ..processes.children import Processes, exit_on_signals
from ..staging.bundled import bundled_jobs
from ..staging.changes import BEST_MODEL, Changes, JobFolder, configure, recording
from ..staging.job import find_job, is_script, stage_job
from ..staging.workspace import Workspace, choose_workspace, claim_workspace, clear_results, find_model, shown
from .arguments import local_path, positive

# Every site's process takes at least this much memory.
_LEAST_SITE_BYTES = 64 << 20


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
    parser.add_argument("--resume", metavar="DIR", type=_path_on_server if remote else local_path, help=keeps)
    parser.add_argument("--keep-every", metavar="N", type=positive, help="also keep the model of every Nth round")
    if not remote:
        parser.add_argument("--data", metavar="DIR", type=local_path, help="the sites' own data, if the job takes it")
    parser.epilog = "Arguments after -- go to the job's job.py, or set its configs' variables: -- --classes 3"
    parser.set_defaults(job_arguments=[], workspace_suffix=suffix, data=None, remote=remote)


def add_attempts_argument(parser: argparse.ArgumentParser) -> None:
    purpose = "with resume, give up after N submissions in a row that get no further (default: %(default)s)"
    parser.add_argument("--attempts", metavar="N", type=positive, default=5, help=purpose)


def _path_on_server(text: str) -> str:
    if not text.startswith(("/", "~")):
        raise argparse.ArgumentTypeError(f"expected an absolute path on the server, not {text!r}")
    return text


def launch(args: argparse.Namespace, execute: Callable[[JobFolder, Workspace, Processes, Display], Outcome]) -> int:
    """Stages the job in a workspace, has `execute` run it, and shows the results. Raises if the job failed."""
    _changes(args)  # refuses flags that do not go together, before a workspace is claimed
    source = find_job(args.job)
    root = choose_workspace(args.workspace, source, args.workspace_suffix)
    if args.resume:
        Workspace(root).check_spares(Path(args.resume))
    with exit_on_signals(), claim_workspace(root) as workspace:
        log = shown(workspace.log)
        with Display(Console(), source.name) as display, Processes(workspace.log, display.refresh) as processes:
            job = prepare(args, source, workspace, processes, display)
            if not args.remote:
                _check_sites_fit(len(job.sites))
            clear_results(workspace)
            processes.share_cores(len(job.sites))
            display.rounds = job.rounds
            sizes = {"site": 0 if args.remote else len(job.sites), "round": job.rounds}
            counts = ", ".join(counted(number, noun) for noun, number in sizes.items() if number)
            display.say(f"{source.name}{counts and ': '}{counts}. NVFlare's output goes to {log}")
            with contextlib.nullcontext() if args.remote else recording(job):
                outcome = execute(job, workspace, processes, display)
            cause = outcome.cause()

        if cause is not None:
            for finding in check_job(job.folder if is_script(source) else source):
                if finding.is_error:
                    display.say(str(finding), "yellow")
            raise TensorStreamError(printable(f"{source.name} failed: {cause} (see {log})"))
        show_results(source.name, root, outcome, display, job)
    return 0


def prepare(
    args: argparse.Namespace, source: Path, workspace: Workspace, processes: Processes, display: Display
) -> JobFolder:
    """Copies the job into the workspace, and applies the flags to the copy."""
    display.stage = "preparing the job"
    changes = stage_job(source, workspace, _changes(args), args.job_arguments, processes)
    variables = () if is_script(source) else args.job_arguments
    return configure(workspace.job, changes, source, lambda note: display.say(f"warning: {note}", "yellow"), variables)


def _changes(args: argparse.Namespace) -> Changes:
    changes = Changes(args.clients, args.rounds, args.codec, args.bits, args.resume, args.data, args.keep_every)
    Options.merge([{"codec": changes.codec, "bits": changes.bits}])
    return changes


def _check_sites_fit(count: int) -> None:
    if count * _LEAST_SITE_BYTES > (limit := memory.limit_bytes()):
        raise ConfigError(f"{count} sites do not fit in this machine's {size(limit)} of memory; lower --clients")


def show_results(name: str, folder: Path, outcome: Outcome, display: Display, job: JobFolder | None = None) -> None:
    """Prints the report on a finished job, which lies in or under `folder`, and where its models are."""
    results, watch = outcome.results, outcome.watch
    display.console.print()
    if find_journal(results):
        print_summary(load_summary(Path(shown(folder))), display.console)
    else:
        display.say(f"{name} finished. It does not stream its tensors; try it with --codec lossless.")
    if watch.errors:
        display.say(f"NVFlare logged {counted(watch.errors, 'error')}, first on {watch.first_error}", "yellow")
    # With a stop condition the last saved model is one round past the best, and was never measured.
    best, last = find_model(results, job.best_model if job else BEST_MODEL), find_model(results)
    model, pretrained = (best, "best_model") if best and job and job.stops_early else (last, "model")
    if last and (kept := kept_models(last)):
        lead = ", such as" if len(kept) > 1 else ":"
        display.say(f"Kept {rounds_in_words(list(kept))}{lead} {shown(kept[min(kept)])}")
    if best and best != model:
        display.say(f"Best model: {shown(best)}")
    if model and any(model.with_name(pretrained).glob("*.safetensors")):
        display.say(f"For from_pretrained: {shown(model.with_name(pretrained))}")
    display.say(f"Model: {shown(model)}" if model else f"Results: {shown(results)}", "bold")
