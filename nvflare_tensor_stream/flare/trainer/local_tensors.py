"""Keeps a site's local tensors at the site. This runs in the job process, around any executor.

It takes them out of each result before the filters run, and puts the site's own values into each later task. It also
passes the model's description on to the trainer, and what the trainer has found on to the server.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from nvflare.apis.dxo import DataKind
from nvflare.apis.shareable import Shareable

from ...checkpoint.names import examples
from ...checkpoint.weights import MappedWeights, Place
from ...errors import ConfigError
from ...options import matcher
from ...scratch.folder import Folder
from ...tensors.spec import is_tensor
from ...wire.description import Description, Findings
from ...wire.message import decode, encode
from ..messages.envelope import MODEL_KEY, add_to_meta

_NOT_SEEN = "its trainer does not use the Client API, or did not load this package"


class Briefing(msgspec.Struct, frozen=True):
    """The message that the job process gives its trainer with each task."""

    description: Description
    lost: str | None = None  # the error for a script with local tensors, if earlier jobs' local tensors are gone


class Remarks(msgspec.Struct, frozen=True):
    """The message that the trainer gives its job process with each result."""

    unchecked: str | None = _NOT_SEEN
    local: tuple[str, ...] = ()  # the script's own patterns of local tensors, and the names tied to those tensors
    withheld: tuple[str, ...] = ()  # tensors that the script has trained, and left out of this result


def local_matcher(description: Description, patterns: Sequence[str] = ()) -> Callable[[str], bool]:
    """Returns a test for the names that are local, or that the server would not average."""
    is_named = matcher((*description.local, *patterns))
    return lambda name: is_named(str(name)) or any(re.search(each, str(name)) for each in description.excluded)


class LocalTensors:
    """Puts a site's local tensors into one task, and takes them out of its result.

    `store` is the folder with the local tensors of the last rounds, and `whole` is the file for the site's whole model.
    `has_trained` says that the site trained in the run's earlier jobs.
    """

    def __init__(
        self, description: Description, store: Path, whole: Path, round: int | None, *, has_trained: bool
    ) -> None:
        self._description, self._store, self._whole, self._round = description, store, whole, round
        self._own, self._lost = self._read(), None
        if has_trained and not self._own:
            self._lost = (
                f"this site trained in an earlier job of the run, and its local tensors are no longer in {store}. "
                "Put that folder back, or start a new run"
            )
            if description.local:
                raise ConfigError(self._lost)
        self._names: Collection[str] = ()  # the names in the server's model
        self._given: dict[str, Any] = {}  # the task's tensors, if the result may have local ones
        self._before: dict[str, Any] = {}  # fingerprints of the tensors that the server would not average

    def give(self, task: Shareable, *, for_client_api: bool) -> None:
        """Puts the site's own values into a task, and for a script the description too."""
        description = self._description
        if for_client_api:
            add_to_meta(task, {MODEL_KEY: encode(Briefing(description, self._lost))})
        if (dxo := _dxo(task)) and dxo.get("kind") == DataKind.WEIGHTS and dxo["data"]:
            self._names = set(params := dxo["data"])
            if self._own:
                from ...checkpoint.files import as_arrays

                has_arrays = any(isinstance(value, np.ndarray) for value in params.values())
                params = {**params, **MappedWeights.of(as_arrays(self._own) if has_arrays else self._own)}
                task["DXO"] = {**dxo, "data": params}
            self._given = dict(params)
            if excluded := list(filter(local_matcher(Description(excluded=description.excluded)), params)):
                from ...models.changes import Fingerprint

                self._before = {it: Fingerprint(params[it], whole=True) for it in excluded if is_tensor(params[it])}

    def take(self, result: Shareable, *, is_training: bool) -> Findings | None:
        """Takes the local tensors out of a result. After training it saves them, and returns the site's findings."""
        if not (dxo := _dxo(result)):
            return None
        meta = dict(dxo.get("meta") or {})
        said = meta.pop(MODEL_KEY, None)
        # A trainer that did not load this package may return the task's meta as it came.
        remarks = decode(said, Remarks, "the trainer's remarks") if said and not _is_briefing(said) else Remarks()
        is_named = matcher((*self._description.local, *remarks.local, *self._own))
        params, is_model = dxo["data"], dxo.get("kind") != DataKind.METRICS
        local = [name for name in params if is_model and is_named(str(name))]
        local += [name for name in self._changed(dxo) if name not in local]
        unknown = [name for name in params if is_model and name not in self._names and name not in local]
        if unknown and self._names and (self._description.local or remarks.local):
            raise ConfigError(
                f"the result has {examples(unknown)}, which the task has not. They could be local tensors under other "
                "names, so nothing is sent. Return the task's own names"
            )
        if said or local:
            shared = {name: value for name, value in params.items() if name not in local} if local else params
            result["DXO"] = {**dxo, "data": shared, "meta": meta}
        if not (is_training and is_model):
            return None
        if local:
            self._keep(dxo, local)
        # The server learns no name of a tensor that only this site has.
        kept = {name for name in self._names if is_named(str(name)) or name in local}
        kept |= set(local) if self._description.adapter else set()
        unchecked = remarks.unchecked if self._description.is_checked else None
        return Findings(unchecked, tuple(sorted(map(str, kept))), remarks.withheld)

    def _changed(self, dxo: Mapping[str, Any]) -> list[str]:
        """Returns the names of the tensors that training has changed, among those that the server would not average."""
        params = {name: dxo["data"][name] for name in self._before if is_tensor(dxo["data"].get(name))}
        if dxo.get("kind") == DataKind.WEIGHT_DIFF:
            return [name for name, difference in params.items() if difference.any()]
        return [name for name, tensor in params.items() if self._before[name].differs_from(tensor)]

    def _keep(self, dxo: Mapping[str, Any], local: Collection[str]) -> None:
        """Writes the round's local tensors, and the whole model. The previous round's file stays, for a resume."""
        from ...checkpoint.files import describe_model, write_checkpoint

        trained = {name: value for name, value in dxo["data"].items() if is_tensor(value)}
        if dxo.get("kind") == DataKind.WEIGHT_DIFF:
            trained = {name: self._given[name] + it for name, it in trained.items() if name in self._given}
        whole = {name: value for name, value in self._given.items() if is_tensor(value)} | trained
        own, metadata = (
            {name: whole[name] for name in (*self._own, *local) if name in whole},
            describe_model(self._round, []),
        )
        with Folder(self._whole.parent).needing(sum(it.nbytes for it in whole.values()), "Free some space there"):
            self._store.mkdir(mode=0o700, parents=True, exist_ok=True)
            wanted = self._earlier(), self._store / f"round-{self._round or 0}.safetensors"
            write_checkpoint(wanted[1], own, metadata, link=False)
            write_checkpoint(self._whole, whole, metadata, link=False)
            for path in set(self._rounds().values()).difference(wanted):
                path.unlink()

    def _read(self) -> dict[str, Place]:
        if (path := self._earlier()) is None:
            return {}
        from ...checkpoint.files import read_checkpoint

        return read_checkpoint(path, self._store / ".unused", as_numpy=False)

    def _earlier(self) -> Path | None:
        """Returns the file of the last round before this task's."""
        files = {number: path for number, path in self._rounds().items() if self._round is None or number < self._round}
        return files[max(files)] if files else None

    def _rounds(self) -> dict[int, Path]:
        return {int(path.stem.removeprefix("round-")): path for path in self._store.glob("round-[0-9]*.safetensors")}


def _dxo(shareable: Shareable) -> dict[str, Any] | None:
    dxo = shareable.get("DXO")
    return dxo if isinstance(dxo, dict) and isinstance(dxo.get("data"), dict) else None


def _is_briefing(packed: bytes) -> bool:
    return "description" in decode(packed, dict, "the trainer's remarks")
