"""What the server tells the sites about its model, and what it has heard from them about theirs."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from nvflare.apis.fl_context import FLContext

from ... import journal
from ...system.atomic import replacing
from ...wire.description import Description, Findings
from ...wire.message import decode
from ..patches import resume, running
from .persistors import SavesCheckpoints
from .workflow_facts import excluded_by, is_one_of, is_stock

_MOST_NAMES = 100


class ModelNotes:
    """Describes the server's model to the sites, and notes what they say of theirs. `add` writes to the journal."""

    def __init__(self, add: Callable[[journal.Record], None]) -> None:
        self.run: str | None = None  # the run's ID, if the job can resume
        self.local_by_site: dict[str, list[str]] = {}
        self._add = add
        self._sent: dict[str, set[str]] = {}
        self._recorded: dict[str, tuple[str | None, list[str]]] = {}
        self._is_source_noted = False

    @property
    def local(self) -> set[str]:
        """The tensors that any site trains and keeps, so that the server's values of them are no site's."""
        return {name for names in self.local_by_site.values() for name in names}

    def description(self, fl_ctx: FLContext) -> Description:
        workflow = running.controller(fl_ctx)
        own = getattr(workflow, "persistor", None)  # a workflow that only evaluates has none
        persistors = (
            each for each in ([own] if own else running.handlers(fl_ctx)) if isinstance(each, SavesCheckpoints)
        )
        described = next(filter(None, (each.description() for each in persistors)), Description())
        if (source := described.source) and source.commit and not self._is_source_noted:
            self._is_source_noted = True
            self._add(journal.HubModel(time.time(), source.name, source.commit, source.subfolder))
        return replace(described, excluded=excluded_by(workflow), run=self.run)

    def hear(self, site: str, packed: Any, sent: Collection[str]) -> None:
        """Notes what a site says with a training result, which has the tensors `sent`.

        A script may send other layers in each round, so what it withholds counts as local only until it is sent once.
        """
        findings = decode(packed, Findings, f"what {site} says of its model")
        (ever_sent := self._sent.setdefault(site, set())).update(sent)
        earlier = set(self.local_by_site.get(site, ()))
        local = sorted({*findings.local, *earlier.difference(sent), *set(findings.withheld).difference(ever_sent)})
        self.local_by_site[site], unchecked = local, findings.unchecked and findings.unchecked[:200]
        if self._recorded.get(site, (None, [])) != (unchecked, local):
            self._recorded[site] = unchecked, local
            self._add(journal.SiteModel(time.time(), site, unchecked, len(local), local[:_MOST_NAMES]))

    def mend_stock_files(self, fl_ctx: FLContext) -> None:
        """Takes the local tensors out of the files that NVFlare's own persistor has saved. Ours never saves them."""
        for persistor in running.handlers(fl_ctx) if self.local else ():
            if is_stock(type(persistor)) and is_one_of(persistor, ["PTFileModelPersistor"]):
                folder = resume.output_folder(persistor)
                for name in (persistor.global_model_file_name, persistor.best_global_model_file_name):
                    _leave_out(self.local, Path(folder, name))


def _leave_out(names: Collection[str], path: Path) -> None:
    import torch

    if path.is_file():
        saved = torch.load(path, mmap=True, weights_only=False)  # safe to unpickle: this job wrote the file
        if saved["model"].keys() & names:
            saved["model"] = {name: value for name, value in saved["model"].items() if name not in names}
            with replacing(path) as partial, partial.open("wb") as file:
                torch.save(saved, file)
