"""Checks a trainer's model against the job's. This runs beside the trainer, and imports nothing heavy by itself.

It stands between the trainer and NVFlare's `receive` and `send`. It is told which model the trainer has by
`client.receive`, by NVFlare's integrations, or by the `load_state_dict` call with which a plain script loads its task.

Only under NVFlare's integrations are tensors renamed here. Any other trainer may ignore names that it does not know,
and renaming its result would then hide that it never loaded the global model.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nvflare.app_common.abstract.fl_model import FLModel, ParamsType

from ... import PACKAGE
from ...checkpoint.ties import left_out, tied_to, ties_of
from ...errors import ConfigError
from ...options import matcher
from ...tensors.prefixes import Renaming, renaming
from ...tensors.spec import SHARDED, is_sharded
from ...wire.description import Description
from ...wire.message import decode, encode
from ..messages.envelope import MODEL_KEY
from ..patches import frameworks
from . import catching_up
from .local_tensors import Briefing, Remarks, local_matcher

if TYPE_CHECKING:
    from ...models.watch import ModelWatch

log = logging.getLogger(PACKAGE)

_SAME = Renaming("", "")
_UNKNOWN = "its script loads the task without client.receive, NVFlare's patch or load_state_dict"


class TrainerFit:
    """Follows one trainer's tasks and results, and the models that it loads them into. `FIT` is the one instance."""

    def __init__(self) -> None:
        self.is_local: Callable[[str], bool] = lambda _: False
        self.briefing: Briefing | None = None  # None in a job that does not stream
        self._local: tuple[str, ...] = ()  # the script's own patterns of local tensors
        self._tied: tuple[str, ...] = ()  # the other names that the trainer's model has for local tensors
        self._task: FLModel | None = None
        self._watches: list[ModelWatch] = []  # one for each model that the current task was loaded into
        self._compared: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._renaming = _SAME
        self._ties: dict[str, str] = {}  # maps each tied name that the server lacks to its name for that tensor
        self._settled_names: set[Any] = set()  # the server's names when the renaming and ties were worked out

    @property
    def description(self) -> Description | None:
        return self.briefing.description if self.briefing else None

    def received(self, task: FLModel) -> FLModel:
        """Returns a task as the trainer is to see it. NVFlare gives the same task again until it is answered."""
        catching_up.note_received(task)
        if task is not self._task:
            self._task, self._watches = task, []
        if packed := (task.meta or {}).pop(MODEL_KEY, None):
            self._brief(decode(packed, Briefing, "the model's description"))
        is_patchable = frameworks.HF_API in sys.modules and frameworks.HUGGING_FACE.is_available(None)
        if is_patchable and frameworks.has_patched_trainer():
            return self.renamed(task, frameworks.hugging_face_state)
        return task

    def adopt(self, task: FLModel, briefing: Briefing | None) -> None:
        """Makes the task that rank 0 has received the current task of another rank."""
        self._task, self._watches = task, []
        if briefing:
            self._brief(briefing)

    def end_task(self) -> None:
        """Ends the task on a rank other than 0, with the check of the base model that `returned` makes on rank 0."""
        watches, self._task, self._watches = self._watches, None, []
        for watch in watches:
            watch.check_base()

    def _brief(self, briefing: Briefing) -> None:
        self.briefing = briefing
        self._match_local()

    def _match_local(self) -> None:
        self.is_local = local_matcher(self.description or Description(), (*self._local, *self._tied))

    def renamed(self, task: FLModel, own_state: Callable[[], Mapping[str, Any]]) -> FLModel:
        """Returns a task under the names of a patched trainer's model."""
        names = task.params.keys() if isinstance(task.params, dict) else None
        extras = self.description.extras if self.description else ()
        if names and names != self._settled_names and (own := own_state()):
            self._settled_names, self._renaming = set(names), (found := renaming(names - extras, own)) or _SAME
            # The Trainer submits its model for evaluation from a file, which has a tied tensor only once.
            self._ties = dict(left_out(ties_of(own), set(map(self._renaming.apply, names))))
            if found:
                whose = "trainer" if found.to else "server"
                log.info(f"the {whose}'s names have the prefix {found.to or found.of!r}, so tensors are renamed to fit")
        if not names or (self._renaming == _SAME and not self._ties):
            return task
        params = {self._renaming.apply(name): value for name, value in task.params.items()}
        return _with(task, params=params | {name: params[given] for name, given in self._ties.items()})

    def keep_local(self, patterns: Sequence[str]) -> None:
        """Adds the script's own patterns of local tensors to the job's."""
        if patterns and not self.briefing:
            raise ConfigError("local needs a job with streaming, which keeps those tensors at the site")
        if patterns and self.briefing and self.briefing.lost:
            raise ConfigError(self.briefing.lost)
        self._local = tuple(patterns)
        self._match_local()

    def meet(self, model: Any) -> None:
        """Compares the model that is about to get the task with the job's, and starts to watch it."""
        description, names = self.description, self.task_params().keys()
        if not (description and names) or any(_holds(each.binding.model, model) for each in self._watches):
            return
        from ...models.binding import bind
        from ...models.comparison import check_ties, compare
        from ...models.watch import ModelWatch

        binding = bind(model, names, is_adapter=bool(description.adapter))
        ties, patterns = binding.ties(), (*description.local, *self._local)
        self._tied = (*{*self._tied, *tied_to(matcher(patterns), ties)},)
        self._match_local()
        if description.is_checked:
            check_ties(binding, ties, description, self.task_params())
        if model not in self._compared:
            self._compared[model] = compare(binding, description, names, self.is_local)
        self._watches.append(ModelWatch(binding, names, description.extras, self.is_local))

    @contextlib.contextmanager
    def ignoring_loads(self) -> Iterator[None]:
        """Ignores `load_state_dict` calls while a model is built, since the script may change it before training."""
        task, self._task = self._task, None
        try:
            yield
        finally:
            self._task = task

    def note_loading(self, module: Any, state: Any) -> None:
        """Calls `meet` for a module if the state that a script is loading into it is the current task."""
        if not (self.description and (names := self.task_params().keys()) and isinstance(state, Mapping)):
            return
        if any(_holds(each.binding.model, module) for each in self._watches):
            return
        from ...checkpoint.modules import adapted_part

        is_the_task = adapted_part(module) is not None if self.description.adapter else not names.isdisjoint(state)
        if is_the_task:
            if self.description.adapter and any(name.startswith("prompt_encoder.") for name in names):
                raise ConfigError(
                    "this adapter's prompts come from a network that set_peft_model_state_dict cannot load. Use "
                    "client.receive(model) and client.send(model, ...)"
                )
            self.meet(module)

    def returned(self, result: FLModel) -> FLModel:
        """Returns a result as the site's job process is to get it."""
        for name in (name for name, value in _params_of(result).items() if is_sharded(value)):
            raise ConfigError(f"cannot send {name!r}: it is {SHARDED}")
        if isinstance(params := result.params, dict) and (self._renaming != _SAME or self._ties):
            back = self._renaming.back()
            result = _with(result, params={back.apply(name): params[name] for name in params if name not in self._ties})
        if self.description is None:
            return result
        task, watches, withheld = self.task_params(), self._watches, []
        self._task, self._watches = None, []
        # A script may also load the task into a model that it does not train, such as FedProx's reference.
        watch = watches[0] if len(watches) == 1 else max(watches, key=lambda it: it.is_trained(task), default=None)
        if watch and isinstance(result.params, dict):
            watch.check_base()
            params = watch.completed(result.params, task, is_difference=result.params_type == ParamsType.DIFF)
            result, withheld = _with(result, params=params), watch.withheld(params, task)
        unchecked = self._compared[watch.binding.model] if watch else _UNKNOWN
        remarks = Remarks(unchecked, (*self._local, *self._tied), tuple(withheld))
        return _with(result, meta={**(result.meta or {}), MODEL_KEY: encode(remarks)})

    def task_params(self) -> Mapping[str, Any]:
        return _params_of(self._task)


FIT = TrainerFit()


def _params_of(model: FLModel | None) -> Mapping[str, Any]:
    return model.params if model and isinstance(model.params, dict) else {}


def _holds(model: Any, part: Any) -> bool:
    return any(each is part for each in model.modules())


def _with(model: FLModel, **fields: Any) -> FLModel:
    """Returns a changed copy. NVFlare keeps the model that it received, and takes a difference from it."""
    changed = copy.copy(model)
    for name, value in fields.items():
        setattr(changed, name, value)
    return changed
