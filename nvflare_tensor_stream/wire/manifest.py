"""A payload as a skeleton, a list of tensor descriptions, and the tensors' bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta

from ..errors import PayloadError, PeerError
from ..options import Options
from ..system import collector
from ..tensors.spec import NUMPY, SCALAR, TORCH, Spec, is_dtype
from ..tensors.tree import Path, map_leaves
from .message import WIRE_VERSION, convert, decode, encode, expect

MAX_DIMENSIONS = 32
MAX_NAME_CHARS = 4096

# A row has a tensor's name, dtype, shape and kind, and the index of the earlier tensor that it is tied to, or -1.
_Row = tuple[str, str, tuple[int, ...], str, Annotated[int, Meta(ge=-1)]]


@dataclass(frozen=True)
class Manifest:
    """A payload without its tensors' bytes: their descriptions, and the skeleton of containers that they go into.

    In the skeleton, the string "<tag>:<i>" stands for tensor i. The tag is random, so no user's string is taken for
    one.
    """

    tag: str
    specs: list[Spec]
    ties: dict[int, int]  # tensor -> the earlier tensor that it is the same view as
    aliases: dict[int, int]  # tied tensor -> the earlier one that it is the very same object as
    skeleton: dict[Any, Any]
    places: list[Path]  # the keys that lead to each tensor

    @property
    def distinct(self) -> Iterable[int]:
        """The indices of the tensors that travel: all but the later names of a tied tensor."""
        return (index for index in range(len(self.specs)) if index not in self.ties)

    @cached_property
    def raw_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)

    @property
    def distinct_bytes(self) -> int:
        return self.raw_bytes - sum(self.specs[index].nbytes for index in self.ties)

    @collector.paused()
    def pack(self) -> dict[str, Any]:
        """Returns the manifest as a dict for NVFlare to carry.

        The rows are encoded here, since NVFlare's serialiser would copy each of them, in Python, at both ends.
        """
        rows = [(s.name, s.dtype, s.shape, s.kind, self.ties.get(i, -1)) for i, s in enumerate(self.specs)]
        lists = {"tensors": encode(rows), "aliases": [list(pair) for pair in self.aliases.items()]}
        return {"version": WIRE_VERSION, "tag": self.tag, **lists, "skeleton": self.skeleton}

    @classmethod
    @collector.paused()
    def parse(cls, packed: Any, options: Options) -> Manifest:
        """Returns a peer's manifest. It checks all that the peer claims, and allocates nothing on the peer's word."""
        version = expect(packed, dict, "the manifest").get("version")
        if type(version) is not int or version != WIRE_VERSION:
            raise PeerError(f"the manifest is not in wire version {WIRE_VERSION}; install one release on all sites")
        specs, ties = parse_rows(packed.get("tensors"), options)
        tag = expect(packed.get("tag"), str, "the manifest's tag")
        skeleton = expect(packed.get("skeleton"), dict, "the manifest's skeleton")
        manifest = cls(
            tag, specs, ties, _parse_aliases(packed.get("aliases", []), ties), *_find_places(skeleton, tag, len(specs))
        )
        check_limits(len(specs), manifest.raw_bytes, options)
        return manifest


def parse_rows(packed: Any, options: Options) -> tuple[list[Spec], dict[int, int]]:
    """Returns the tensors that a manifest lists, and their ties."""
    rows = decode(packed, list[_Row], "the manifest's list of tensors")
    check_limits(len(rows), 0, options)
    specs: list[Spec] = []
    ties = {}
    for index, (name, dtype, shape, kind, tie) in enumerate(rows):
        spec = _spec_of(name, dtype, shape, kind)
        if tie >= 0:
            if tie >= index or tie in ties or (specs[tie].layout, specs[tie].kind) != (spec.layout, spec.kind):
                raise PeerError(f"the manifest ties {spec.key!r} to a tensor that is not like it")
            ties[index] = tie
        specs.append(spec)
    return specs, ties


def marker(tag: str, index: int) -> str:
    return f"{tag}:{index}"


def check_limits(count: int, nbytes: int, options: Options) -> None:
    """Raises `PeerError` if a payload has more tensors or more bytes than the options allow.

    A tied tensor counts under each of its names, since each takes memory or disk when it arrives.
    """
    if not 0 <= count <= options.max_tensors:
        raise PeerError(f"{count} tensors are over the limit of {options.max_tensors}; raise max_tensors to allow it")
    if not 0 <= nbytes <= options.max_bytes:
        raise PeerError(f"{nbytes} bytes are over the limit of {options.max_bytes}; raise max_bytes to allow it")


def _find_places(skeleton: dict[Any, Any], tag: str, count: int) -> tuple[dict[Any, Any], list[Path]]:
    """Returns a copy of the skeleton, and the path of each tensor's marker in it."""
    waiting, prefix = {marker(tag, index): index for index in range(count)}, f"{tag}:"
    places: list[Path] = [()] * count

    def note(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, str) and leaf.startswith(prefix):
            if leaf not in waiting:
                raise PeerError("the manifest's skeleton names a tensor twice, or one that is not listed")
            places[waiting.pop(leaf)] = path
        return leaf

    try:
        copy = map_leaves(skeleton, note)
    except PayloadError as error:
        raise PeerError(f"the manifest's skeleton is too deep: {error}") from None
    if waiting:
        raise PeerError(f"the manifest's skeleton has no place for {len(waiting)} of its tensors")
    return copy, places


def _parse_aliases(rows: Any, ties: dict[int, int]) -> dict[int, int]:
    aliases = dict(convert(rows, list[tuple[int, int]], "the manifest's list of aliases"))
    if any(first in aliases or ties.get(index) != ties.get(first, first) for index, first in aliases.items()):
        raise PeerError("the manifest gives one object to tensors that are not tied")
    return aliases


def _spec_of(name: str, dtype: str, shape: tuple[int, ...], kind: str) -> Spec:
    if len(name) > MAX_NAME_CHARS:
        raise PeerError(f"a tensor's name in the manifest is longer than {MAX_NAME_CHARS} characters")
    if kind not in (TORCH, NUMPY, SCALAR) or not is_dtype(dtype, kind):
        raise PeerError(f"the manifest gives {name!r} an unknown dtype: {kind[:20]!r} {dtype[:40]!r}")
    if len(shape) > (0 if kind == SCALAR else MAX_DIMENSIONS) or min(shape, default=0) < 0:
        raise PeerError(f"the manifest gives {name!r} an impossible shape")
    spec = Spec(name, dtype, shape, kind)
    # An empty tensor has no bytes to limit, but its strides still have to fit 64 bits.
    if math.prod(n or 1 for n in shape) * spec.itemsize >= 1 << 62:
        raise PeerError(f"the manifest gives {name!r} an impossible shape")
    return spec
