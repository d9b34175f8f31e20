"""Binds a trainer's model to the names by which the job exchanges its tensors."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from ..checkpoint.adapters import PREFIX, prompt_encoder_state
from ..checkpoint.modules import adapted_part, adapter_name, own_names
from ..checkpoint.names import examples
from ..checkpoint.ties import Ties, left_out, ties_of
from ..errors import ConfigError
from ..tensors.prefixes import Renaming, renaming
from ..tensors.spec import is_sharded, is_tensor
from .boxes import held

IsLocal = Callable[[str], bool]
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")  # `torch.compile` puts this into the keys of what it wraps
# This caches each adapted model's state dict keys, and the key behind each name that PEFT saves. PEFT is slow at that.
_KEYS: weakref.WeakKeyDictionary[Any, tuple[set[str], dict[str, str]]] = weakref.WeakKeyDictionary()


class WholeModel:
    """A model whose state dict the job exchanges. `names` are the names of the task's tensors."""

    def __init__(self, model: Any, names: Collection[str]) -> None:
        self.model, self._names = model, set(names)

    def state(self) -> dict[str, Any]:
        """Returns all of the model's tensors. A tensor that is trained requires a gradient."""
        state = self.model.state_dict(keep_vars=True)
        return {name: state[key] for name, key in self._keys(state).items()}

    def load(self, params: Mapping[str, Any], is_local: IsLocal) -> None:
        """Loads a task, which must have each of the model's tensors but the local ones, and no other."""
        state = self.model.state_dict(keep_vars=True)
        keys = self._keys(state)
        ties = ties_of({name: state[key] for name, key in keys.items()})
        params = {**params, **{name: params[given] for name, given in left_out(ties, params)}}
        _check_names(params.keys() - keys.keys(), [name for name in keys if name not in params and not is_local(name)])
        loaded = (name for name, value in params.items() if fits(state[keys[name]], value) or not is_local(name))
        _load(self.model, {keys[name]: params[name] for name in loaded})

    def live(self) -> dict[str, Any]:
        """Returns the model's parameters and buffers. Unlike `state`, it waits for no other rank."""
        own = _live(self.model, None)
        return {name: own[key] for name, key in self._keys(own).items()}

    def ties(self) -> Ties:
        """Returns the names of each tied tensor."""
        return ties_of(self.live())

    def _keys(self, state: dict[str, Any]) -> dict[str, str]:
        """Returns the state dict's key for each of the job's names."""
        if self._names <= state.keys():
            return {key: key for key in state}
        own = own_names(self.model, state)
        back = (renaming(self._names, own) or Renaming("", "")).back()
        return {back.apply(name): key for name, key in own.items()}


class AdaptedModel:
    """A model with a PEFT adapter. The job exchanges the adapter, and may add some of the base's tensors."""

    def __init__(self, model: Any) -> None:
        import peft

        if (adapted := adapted_part(model)) is None:
            raise ConfigError(
                "the job trains an adapter, and the trainer's model has none. Take the model from client.load_model()"
            )
        self.model, self.adapted = model, adapted
        self.name = adapter_name(adapted)
        self.config = adapted.peft_config[self.name]
        # transformers can add an adapter without PEFT's wrapper, and so without its prefix.
        self._prefix = "" if isinstance(adapted, peft.PeftModel) else PREFIX

    def state(self) -> dict[str, Any]:
        """Returns all of the model's tensors: the adapter's as PEFT saves them, and the others by their keys."""
        return dict(pair for part in self._parts() for pair in part.items())

    def ties(self) -> Ties:
        return ties_of(self.state())

    def saved_names(self) -> set[str]:
        """Returns the names under which PEFT itself saves and loads the adapter."""
        return set(self._peft_state(self.adapted.state_dict()))

    def unsent(self, is_sent: Callable[[str], bool]) -> dict[str, Any]:
        """Returns the model's own tensors that no result has, also those outside the part with the adapter."""
        state = self.adapted.state_dict(keep_vars=True)
        keys = {*self._peft_keys(state)[0].values(), *(key for key in state if key.startswith("prompt_encoder."))}
        own = _live(self.adapted, state)
        sent = {id(tensor) for key, tensor in own.items() if key in keys or is_sent(self._name(key))}
        own = own if self.model is self.adapted else _live(self.model, self.model.state_dict())
        distinct = {id(tensor): (key, tensor) for key, tensor in reversed(own.items()) if id(tensor) not in sent}
        return {key: _own_part(tensor) for key, tensor in reversed(distinct.values())}

    def load(self, params: Mapping[str, Any], is_local: IsLocal) -> None:
        """Loads a task, which must have each of the adapter's tensors but the local ones."""
        import peft

        saved, others = self._parts()
        lacking = [name for name in saved if name not in params and not is_local(name)]
        _check_names(params.keys() - saved.keys() - others.keys(), lacking)
        state = self.adapted.state_dict(keep_vars=True)
        keys, made = self._peft_keys(state) if saved else ({}, {})
        if made:
            tensors = {name.removeprefix(self._prefix): _tensor(params.get(name, it)) for name, it in saved.items()}
            with self._unpruned(), _naming_shapes():
                peft.set_peft_model_state_dict(self.adapted, tensors, self.name)
        own = saved | others
        loaded = (name for name in params if name not in made and (fits(own[name], params[name]) or not is_local(name)))
        _load(self.adapted, {keys.get(name) or self._key(name, state): params[name] for name in loaded})

    def load_others(self, params: Mapping[str, Any]) -> None:
        """Loads tensors that PEFT does not save."""
        if params:
            state = self.adapted.state_dict()
            _load(self.adapted, {self._key(name, state): value for name, value in params.items()})

    def _name(self, key: str) -> str:
        return self._prefix + _COMPILED.sub("", key)

    def _key(self, name: str, state: Mapping[str, Any]) -> str:
        key = name.removeprefix(self._prefix)
        return key if key in state else next(each for each in state if self._name(each) == name)

    def _parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the tensors that go through PEFT, and the others."""
        state = self.adapted.state_dict(keep_vars=True)
        # Where a network makes the prompts, it is that network which the sites train.
        saved = {} if prompt_encoder_state(self.adapted) else self._peft_state(state)
        identities = set(map(id, saved.values()))
        return saved, {self._name(key): tensor for key, tensor in state.items() if id(tensor) not in identities}

    def _peft_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns the tensors that PEFT saves, under its names."""
        keys, made = self._peft_keys(state)
        return {name: state[key] for name, key in keys.items()} | made

    def _peft_keys(self, state: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns the key of each tensor that PEFT saves as it is, and the tensors that it makes to save them."""
        import peft

        if (known := _KEYS.get(self.adapted)) and known[0] == state.keys():
            return known[1], {}
        # PEFT would gather a sharded tensor, so it is shown one without values. Tied tensors become two objects.
        shown = {key: _stand_in(tensor) for key, tensor in state.items()}
        key_of = {id(tensor): key for key, tensor in shown.items()}
        with self._unpruned():
            saved = peft.get_peft_model_state_dict(self.adapted, shown, self.name, save_embedding_layers=False)
        keys = {self._name(name): key_of[id(it)] for name, it in saved.items() if id(it) in key_of}
        made = {self._name(name): it for name, it in saved.items() if id(it) not in key_of}
        if not made:
            _KEYS[self.adapted] = set(state), keys
        return keys, made

    @contextlib.contextmanager
    def _unpruned(self) -> Iterator[None]:
        """Keeps AdaLoRA's tensors at their first size, which is the job's. The ranks that AdaLoRA dropped are zero."""
        pruned = self.config.rank_pattern if self.config.peft_type == "ADALORA" else None
        if pruned:
            self.config.rank_pattern = None
        try:
            yield
        finally:
            if pruned:
                self.config.rank_pattern = pruned


Binding = WholeModel | AdaptedModel


def bind(model: Any, names: Collection[str], *, is_adapter: bool) -> Binding:
    """Returns the binding of a model: to its adapter if the job trains one, and otherwise to its whole state dict."""
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    return AdaptedModel(model) if is_adapter else WholeModel(model, names)


def fits(own: Any, given: Any) -> bool:
    """Tells whether two tensors have the same shape. A site's local tensor may differ in shape from the server's."""
    return getattr(own, "shape", None) == getattr(given, "shape", None)


def _check_names(unknown: Collection[str], lacking: Collection[str]) -> None:
    problems = [f"the trainer's model lacks {examples(sorted(unknown))}"] if unknown else []
    problems += [f"the job's model lacks {examples(lacking)}"] if lacking else []
    if problems:
        fix = "Build the job's model" + ", or name in local= the tensors that are this site's own" * (not unknown)
        raise ConfigError(f"{', and '.join(problems)}. {fix}")


def _load(model: Any, params: Mapping[str, Any]) -> None:
    with _naming_shapes():
        model.load_state_dict({key: _tensor(value) for key, value in params.items()}, strict=False)


def _live(model: Any, keys: Collection[str] | None) -> dict[str, Any]:
    """Returns the model's own tensor for each key, or for all keys if None. A hook may put copies in a state dict."""
    pairs = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
    return {key: tensor for key, tensor in pairs if keys is None or key in keys}


def _stand_in(value: Any) -> Any:
    if is_sharded(value):
        return torch.empty(value.shape, device="meta")
    return value.detach() if torch.is_tensor(value) else value


def _own_part(tensor: Any) -> Any:
    return held(tensor).requires_grad_(tensor.requires_grad) if is_sharded(tensor) else tensor


def _tensor(value: Any) -> Any:
    return torch.as_tensor(value) if is_tensor(value) and not torch.is_tensor(value) else value


@contextlib.contextmanager
def _naming_shapes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (lines := [line.strip() for line in str(error).splitlines() if "size mismatch for" in line]):
            raise
        raise ConfigError(f"the trainer's model is not the job's: {lines[0]}") from None
