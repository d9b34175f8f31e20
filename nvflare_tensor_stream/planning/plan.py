"""Presents a job's costs as tables and sentences, and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..codecs import LOSSLESS, TABLE
from ..system.units import duration, rate, size
from . import costs
from .costs import LEAST, LIKELY, MOST, PLAIN, PLANNED_CODECS, Costs, PlannedJob
from .reading import SIZE, Lora

_WAYS = (PLAIN, *PLANNED_CODECS)
# A range is shown only if its top is more than this many times its bottom. Ranges of disk are always shown.
_NOTABLE = 1.25


@dataclass(frozen=True)
class Forecast:
    """The answer of the command `plan`: a job's costs, the recommended codec, and the assumptions behind them."""

    job: PlannedJob
    source: str  # as the user named the model
    kind: str
    dtype: str | None
    lora: Lora | None

    def to_json(self) -> dict[str, Any]:
        def figures(codec: str) -> dict[str, Any]:
            least, likely, most = (_rounded(costs.costs(self.job, codec, case)) for case in (LEAST, LIKELY, MOST))
            return {**likely, "ranges": {name: [least[name], most[name]] for name in likely}}

        model = self.job.model
        return {
            "model": {"parameters": model.values, "bytes": model.nbytes, "dtype": model.dtype},
            "codecs": {codec: figures(codec) for codec in _WAYS},
            "recommended": costs.recommended(self.job),
            "lines": self.lines(),
            "rank_bytes": round(costs.rank_bytes(self.job)),
            "resume_folder_bytes": round(costs.resume_folder_bytes(self.job)),
            "server_pod_bytes": {codec: round(costs.server_pod_bytes(self.job, codec)) for codec in PLANNED_CODECS},
            "assumptions": list(self.assumptions()),
        }

    def headline(self) -> list[str]:
        job, model = self.job, self.job.model
        what = f"a LoRA adapter of rank {self.lora.rank}, with " if self.lora else ""
        server = f", the server at {rate(job.server_link)}" if job.server_link < math.inf else ""
        return [
            f"{self.source}: {what}{model.values:,} values in {model.dtype}, {size(model.nbytes)}",
            f"Sites: {job.sites}, each at {rate(job.link)}{server}. Rounds: {job.rounds}.",
        ]

    def tables(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        """Yields the headers and the rows of each table."""
        periods = {"First round": "first_round", "Later round": "round", "Whole job": "job"}
        yield self._table("Bytes sent", {label: f"{name}_bytes" for label, name in periods.items()}, size)
        yield self._table("Time", {label: f"{name}_seconds" for label, name in periods.items()}, duration)
        room = ("Server memory", "Server disk", "Site memory", "Site disk")
        yield self._table("Room", {label: f"{label.lower().replace(' ', '_')}_bytes" for label in room}, size)
        yield (
            ["In a pod", "Server disk"],
            [[each, size(costs.server_pod_bytes(self.job, each))] for each in PLANNED_CODECS],
        )

    def recommendation(self) -> str:
        codec = costs.recommended(self.job)
        ours, plain, exact = (costs.costs(self.job, each) for each in (codec, PLAIN, LOSSLESS))
        why = "It is exact, and no other codec would save much time."
        if TABLE[codec].lossy:
            why = f"It is lossy. The exact codec, lossless, would take {duration(exact.job_seconds)}."
        return (
            f"Use {codec}: about {size(ours.job_bytes)} and {duration(ours.job_seconds)} for the whole job, against "
            f"{size(plain.job_bytes)} and {duration(plain.job_seconds)} with NVFlare alone. {why}"
        )

    def lines(self) -> list[str]:
        """Returns the lines of Python that a user can paste into a job.

        The recipe's line is left out unless there is a real model, and for LoRA one that PEFT can adapt.
        """
        job, codec = self.job, costs.recommended(self.job)
        line = f'enable_streaming(recipe, codec="{codec}"{f", keep_every={job.keep_every}" * bool(job.keep_every)})'
        if self.kind == SIZE or job.model.guessed:
            return [line]
        arguments = {"model": self.source, "min_clients": job.sites, "num_rounds": job.rounds}
        arguments |= {"train_script": "client.py", "codec": codec, "dtype": self.dtype, "optimizer": job.optimizer}
        arguments |= {"lora": self.lora and self.lora.settings(), "launch_external_process": job.external}
        arguments |= {"keep_every": job.keep_every}
        arguments |= {"command": job.ranks > 1 and f"torchrun --standalone --nproc-per-node {job.ranks}"}
        written = (f"{name}={_literal(value)}" for name, value in arguments.items() if value)
        return [line, f"recipe = StreamingFedAvgRecipe({', '.join(written)})"]

    def assumptions(self) -> Iterator[str]:
        job = self.job
        if self.kind == SIZE and not self.dtype:
            yield "The model is in float32 (--dtype)."
        if job.model.guessed:
            yield "The adapter's size is a guess for a typical transformer. With a Hub name and PEFT it is exact."
        if self.lora and not self.lora.targets:
            yield "LoRA adapts the layers that PEFT chooses by default (--lora-targets)."
        if not self.lora:
            yield f"Training changes {100 * job.trained:.3g}% of the model (--trained, --lora)."
            yield "The model is pretrained. From scratch, the first two rounds cost about what mxint8's do."
        if job.training_seconds:
            yield f"Training takes {duration(job.training_seconds)} a round, and the sites' start is not counted."
        else:
            yield "The times leave out training (--training-time) and the sites' start."
        if job.server_link == math.inf:
            yield "The server's link is fast enough for all the sites at once (--server-link)."
        yield (
            "The next model is sent ahead, while the results go up. With a filter on the server or a quorum it is not, "
            "and a round's transfers take up to twice as long."
        )
        if job.cached:
            yield "The sites have the model in a cache, and skip the first download (--no-cached)."
        else:
            yield "The sites download the first model whole" + ("." if self.lora else " (--cached).")
        if job.width == 2 and not job.fp32_results:
            yield f"The trainers return the model in {job.model.dtype}. In fp32 it takes more (--fp32-results)."
        if not job.external:
            yield "Each trainer runs in NVFlare's job process. A process of its own needs more disk (--external)."
        if job.ranks > 1:
            yield (
                f"Each of a site's {job.ranks} ranks holds {size(costs.rank_bytes(job))} of the weights, and its share "
                "of the gradients and the optimiser. They call client.receive and client.send."
            )
        yield "A site's memory is what it needs beside its trainer's own model, optimiser and data."
        yield (
            "The server uses StreamingFedAvgRecipe or DiskAggregator. With NVFlare's own aggregator it needs about "
            f"{size(costs.stock_server_bytes(job))} of memory."
        )
        if job.keep_every:
            yield f"The server and a resume folder each keep the models of {job.kept_models} rounds (--keep-every)."
        if job.best_model is None:
            yield (
                "The server needs the larger amount of disk if it keeps a best model, as it does when the sites report "
                "the job's key_metric (--best-model, --no-best-model)."
            )
        yield (
            "The server's disk leaves out logs, the checkpoint that the job starts from, and "
            f"{size(costs.resume_folder_bytes(job))} for a resume folder. In a pod it includes that checkpoint, and "
            "NVFlare's zip of the result."
        )

    def _table(
        self, title: str, columns: dict[str, str], show: Callable[[float], str]
    ) -> tuple[list[str], list[list[str]]]:
        rows = []
        for codec in _WAYS:
            cases = [costs.costs(self.job, codec, case)._asdict() for case in (LEAST, LIKELY, MOST)]
            cells = (
                _cell([each[name] for each in cases], show, 1 if "disk" in name else _NOTABLE)
                for name in columns.values()
            )
            rows.append(["NVFlare alone" if codec == PLAIN else codec, *cells])
        return [title, *columns], rows


def _cell(cases: list[float], show: Callable[[float], str], narrowest: float) -> str:
    least, likely, most = cases
    if most <= narrowest * least or show(least) == show(most):
        return show(likely)
    number, _, unit = show(least).partition(" ")
    return f"{number if show(most).endswith(f' {unit}') else show(least)} to {show(most)}"


def _rounded(figures: Costs) -> dict[str, float]:
    return {
        name: round(value) if name.endswith("bytes") else round(value, 3) for name, value in figures._asdict().items()
    }


def _literal(value: Any) -> str:
    """Writes a value as Python source. JSON's strings are Python's too, and have the quotes that the docs use."""
    return "True" if value is True else json.dumps(value, ensure_ascii=False)
