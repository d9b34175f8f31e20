"""Takes a payload apart into a manifest and tensors, and puts it together again."""

from __future__ import annotations

import secrets
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from nvflare.fuel.utils import fobs

from ...errors import PayloadError
from ...system import collector
from ...tensors.spec import WEIGHTS_PREFIX, TensorBytes, is_tensor
from ...tensors.tree import Path, map_leaves, path_name
from ...transfer.server.results import PackedParams, Result
from ...utils import chunk_tensors_from_params, merge_params_dicts, update_params_with_tensors
from ...wire.manifest import MAX_DIMENSIONS, MAX_NAME_CHARS, Manifest, marker

_WEIGHTS = ("DXO", "data")
_PLAIN = {str, bytes, float, bool, type(None)}


def find_tensors(content: dict[Any, Any]) -> Iterator[tuple[Path, Any]]:
    for parents, chunk in chunk_tensors_from_params(content, chunk_size=None, any_container=True, keep_arrays=True):
        for key, tensor in chunk.items():
            yield (*parents, key), tensor


@collector.paused()
def split(content: dict[Any, Any]) -> tuple[Manifest, list[TensorBytes]]:
    """Returns a payload's manifest and its tensors, without changing `content`.

    A value that cannot be carried raises a `PayloadError` that names its key.
    """
    tag = secrets.token_hex(8)
    tensors: list[TensorBytes] = []
    indices: dict[Path, int] = {}
    names: set[str] = set()
    views: dict[Hashable, int] = {}
    objects: dict[int, int] = {}
    ties: dict[int, int] = {}
    aliases: dict[int, int] = {}
    for index, (path, value) in enumerate(find_tensors(content)):
        name = path_name(path)[: MAX_NAME_CHARS - 16]
        tensor = TensorBytes(f"{name}#{index}" if name in names else name, value)
        if len(tensor.spec.shape) > MAX_DIMENSIONS:
            raise PayloadError(f"cannot carry {tensor.spec.key!r}: it has more than {MAX_DIMENSIONS} dimensions")
        names.add(name)
        tensors.append(tensor)
        indices[path] = index
        if (first := views.setdefault(tensor.memory(), index)) != index:
            ties[index] = first
        if (first := objects.setdefault(id(value), index)) != index and index in ties:
            aliases[index] = first

    def in_skeleton(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, str) or type(path[-1]) is not int or not path[-1]:  # a list's items share their keys
            _check_text(path, leaf)
        return marker(tag, indices[path]) if is_tensor(leaf) else _wrapped(tag.encode(), path, leaf)

    skeleton = map_leaves(content, in_skeleton)
    return Manifest(tag, [tensor.spec for tensor in tensors], ties, aliases, skeleton, list(indices)), tensors


@collector.paused()
def join(manifest: Manifest, tensors: Iterable[tuple[int, Any]]) -> dict[Any, Any]:
    """Returns the manifest's skeleton, with each of the numbered `tensors` in its place."""
    tree: dict[Any, Any] = {}
    placed = ((manifest.places[index], tensor) for index, tensor in tensors)
    for parents, siblings in groupby(placed, key=lambda item: item[0][:-1]):
        update_params_with_tensors(tree, parents, {path[-1]: tensor for path, tensor in siblings})
    return merge_params_dicts(
        map_leaves(manifest.skeleton, partial(_unwrapped, manifest.tag.encode())), tree, any_container=True
    )


@collector.paused()
def join_result(result: Result) -> dict[Any, Any]:
    """Rebuilds a result's content. Weights that were stored packed stay so, if they are a flat dict of only tensors."""
    manifest = result.manifest
    weights = {path[-1]: index for index, path in enumerate(manifest.places) if path[:-1] == _WEIGHTS}
    dxo = manifest.skeleton.get("DXO")
    data = dxo.get("data") if result.packed and isinstance(dxo, dict) else None
    if not (isinstance(data, dict) and weights and len(data) == len(weights)):
        return join(manifest, enumerate(result.tensors(range(len(manifest.specs)))))
    others = sorted(set(range(len(manifest.specs))) - set(weights.values()))
    content = join(manifest, zip(others, result.tensors(others), strict=True))
    content["DXO"]["data"] = PackedParams.of(result, {key: weights[key] for key in data})
    return content


def _check_text(path: Path, leaf: Any) -> None:
    try:
        "".join(each for each in (*path, leaf) if isinstance(each, str)).encode()
    except UnicodeEncodeError:
        key = path_name(path).removeprefix(WEIGHTS_PREFIX)
        raise PayloadError(f"cannot carry {key!r}: its name or its text is not valid Unicode; change it") from None


def _wrapped(tag: bytes, path: Path, value: Any) -> Any:
    """Returns an unusual value as tagged bytes. Sent as it is, a value that one end cannot read would end the job."""
    if type(value) in _PLAIN or type(value).__module__.startswith("nvflare."):
        return value
    if type(value) is int and abs(value) < 1 << 63:
        return value
    try:
        return tag + fobs.dumps(value)
    except Exception as error:
        raise _uncarriable(path, f"serialise a {type(value).__name__} ({error})") from None


def _unwrapped(tag: bytes, path: Path, value: Any) -> Any:
    if not (isinstance(value, bytes | bytearray | memoryview) and value[: len(tag)] == tag):
        return value
    try:
        return fobs.loads(bytes(value[len(tag) :]))
    except Exception as error:
        raise _uncarriable(path, f"rebuild it ({error})") from None


def _uncarriable(path: Path, what: str) -> PayloadError:
    key = path_name(path).removeprefix(WEIGHTS_PREFIX)
    return PayloadError(f"cannot carry {key!r}: NVFlare cannot {what}. Convert it to a tensor or a plain type")
