"""Reads checkpoints without loading them, and writes safetensors files a piece at a time."""

from __future__ import annotations

import contextlib
import json
import math
import os
import struct
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from ..codecs.base import Bytes, spans
from ..errors import ConfigError, PayloadError
from ..options import DTYPES
from ..scratch.blobs import Extent
from ..scratch.folder import DiskFile, Folder, Use
from ..scratch.snapshots import MappedFile, Snapshot
from ..system.atomic import replacing
from ..system.documents import BadDocument, parse_json, read_object
from ..tensors.spec import NUMPY, TORCH, Spec, TensorBytes, describe, is_dtype, is_tensor
from ..wire.manifest import MAX_DIMENSIONS
from .contents import CONFIG, no_weights, shards_of, weights_file
from .converted import put_all
from .pickled import read_state_dict
from .ties import Ties, same_content
from .weights import Place, check_unchanged, places_of

CHECKPOINT_VERSION = 1

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "F4",  # torch counts pairs of values, and safetensors counts values
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: dtype for dtype, code in _CODES.items()}
_NUMPY_DTYPES = {dtype for dtype in _CODES if not dtype.startswith(("bfloat", "float8", "float4"))}
_METADATA = "__metadata__"
_TIES = "ties"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "shared.weight")
_HEADER_LENGTH = struct.Struct("<Q")
_MOST_PARTS = 1024
_WRITE_BYTES = 4 << 20
# A `MappedFile` that is a whole checkpoint notes each tensor's offset and layout under this key.
_CHECKPOINT = "checkpoint"


def read_checkpoint(path: Path, scratch: Path, *, as_numpy: bool, guess_head: bool = True) -> dict[str, Place]:
    """Returns where each tensor lies, by its saved name. A .pt file is first copied to `scratch`, which is unlinked."""
    if path.is_dir():
        places = _read_folder(path, scratch)
        places |= _tied_head(path, places) if guess_head else {}
    elif path.is_file():
        places = _read_shards(path, scratch)
    else:
        raise ConfigError(f"the checkpoint {path} does not exist on the server")
    if not places:
        raise ConfigError(f"the checkpoint {path} holds no tensors")
    return as_arrays(places) if as_numpy else places


def as_arrays(places: Mapping[str, Place]) -> dict[str, Place]:
    """Returns the places, marked to be viewed as NumPy arrays. Tensors whose dtype NumPy lacks stay torch tensors."""
    return {
        name: place._replace(spec=replace(place.spec, kind=NUMPY)) if place.spec.dtype in _NUMPY_DTYPES else place
        for name, place in places.items()
    }


def main_dtype(specs: Iterable[Spec]) -> str | None:
    """Returns the dtype that most of a model's float values have, or None if it has no floats."""
    counts: Counter[str] = Counter()
    for spec in specs:
        counts[spec.dtype] += spec.count if spec.dtype in DTYPES else 0
    return max(+counts, key=counts.__getitem__, default=None)


def describe_model(round: int | None, ties: Ties, local: Collection[str] = ()) -> dict[str, str]:
    """Returns a checkpoint's metadata. `round` made the model, and `local` names the tensors that it lacks."""
    lists = {_TIES: ties, "local": sorted(local)}
    return ({} if round is None else {"round": str(round)}) | {key: json.dumps(it) for key, it in lists.items() if it}


class ModelFile:
    """A new model in a working file, written in any order.

    Given `metadata`, and tensors that safetensors can hold, it is laid out as a checkpoint and sent to the disk as it
    is written. `write_checkpoint` then only has to give it a name.
    """

    def __init__(self, folder: Folder, specs: Mapping[str, Spec], metadata: Mapping[str, str] | None) -> None:
        self._specs = specs
        self._is_checkpoint = metadata is not None and all(_can_save(name, spec) for name, spec in specs.items())
        header, self._offsets, nbytes = _lay_out(specs, metadata if self._is_checkpoint else None)
        self._file = folder.create(nbytes, Use.PUBLISHED if self._is_checkpoint else Use.SCRATCH)
        self._file.write(0, header)

    def write(self, pieces: Iterable[tuple[str, int, Bytes]]) -> None:
        """Writes pieces, each a tensor's name, an offset in that tensor, and bytes. Adjacent pieces share a call."""
        start = end = 0
        run: list[Bytes] = []
        for name, offset, data in pieces:
            at = self._offsets[name] + offset
            if at != end or end - start >= _WRITE_BYTES or len(run) == _MOST_PARTS:
                self._write(start, end, run)
                start, run = at, []
            run.append(data)
            end = at + len(data)
        self._write(start, end, run)

    def _write(self, start: int, end: int, run: list[Bytes]) -> None:
        if run:
            self._file.write_together(start, run)
        if self._is_checkpoint and start // _WRITE_BYTES < (block := end // _WRITE_BYTES):
            self._file.start_flush((block - 1) * _WRITE_BYTES, _WRITE_BYTES)

    def extent(self, name: str) -> Extent:
        return Extent(self._file, self._offsets[name], self._specs[name].nbytes)

    def places(self) -> dict[str, Place]:
        mapped = MappedFile(self._file, watch=self._is_checkpoint)
        if self._is_checkpoint:
            mapped.notes[_CHECKPOINT] = [(name, self._offsets[name], spec.layout) for name, spec in self._specs.items()]
        return {name: Place(mapped, self._offsets[name], spec) for name, spec in self._specs.items()}


def write_checkpoint(path: Path, weights: Mapping[str, Any], metadata: Mapping[str, str], *, link: bool = True) -> None:
    """Replaces `path` only once the new file is whole and on the disk. A tied tensor is written under each name.

    With `link`, weights that are an untouched `ModelFile` on the same file system are linked, with its own metadata.
    """
    with replacing(path) as partial:
        if not (link and _link(weights, partial)):
            _write(weights, metadata, partial)
        check_unchanged(weights.values())


def _link(weights: Mapping[str, Any], path: Path) -> bool:
    """Hard-links `path` to the `ModelFile` that the weights view, if they are all of it. Tells whether it did."""
    places = dict(zip(weights, places_of(weights.values()), strict=True))
    files = {place.file for place in places.values() if place}
    if len(files) != 1 or (listed := (mapped := files.pop()).notes.get(_CHECKPOINT)) is None:
        return False
    if len(listed) != len(weights) or not isinstance(mapped.file, DiskFile):
        return False
    for name, offset, layout in listed:
        if place := places.get(name):
            same = (place.offset, place.spec.layout) == (offset, layout)
        else:  # an empty tensor lies nowhere
            same = is_tensor(weights.get(name)) and 0 in layout[1] and describe(name, weights[name]).layout == layout
        if not same:
            return False
    with contextlib.suppress(OSError):  # another file system, or one without hard links
        os.link(mapped.file.path, path)
        return True
    return False


def savable(weights: Mapping[str, Any]) -> dict[str, TensorBytes]:
    """Returns the bytes of each tensor. Raises `PayloadError` for a model that no checkpoint can hold."""
    tensors = {}
    for name, value in weights.items():
        if isinstance(name, str) and not _is_name(name):
            raise PayloadError(f"cannot save {name!r}: safetensors cannot hold a tensor of that name; rename it")
        tensor = TensorBytes(name, value) if isinstance(name, str) and is_tensor(value) else None
        if tensor is None or not _can_save(name, tensor.spec):
            found = tensor.spec.dtype if tensor else type(value).__name__
            raise PayloadError(f"cannot save {name!r} ({found}): safetensors holds a flat dict of numeric tensors")
        tensors[name] = tensor
    return tensors


def _write(weights: Mapping[str, Any], metadata: Mapping[str, str], path: Path) -> None:
    tensors = savable(weights)
    header, offsets, _ = _lay_out({name: tensor.spec for name, tensor in tensors.items()}, metadata)
    with path.open("wb") as file:
        file.write(header)
        for name in offsets:
            for span in spans(tensors[name].nbytes, _WRITE_BYTES):
                file.write(tensors[name].read(*span).data)
                if span[1] == _WRITE_BYTES and hasattr(os, "posix_fadvise"):
                    # The disk starts writing now, not at the fsync, and the written pages leave the page cache.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def header_of(specs: Mapping[str, Spec]) -> bytes:
    return _lay_out(specs, {})[0]


def _can_save(name: Any, spec: Spec) -> bool:
    return isinstance(name, str) and _is_name(name) and spec.dtype in _CODES


def _is_name(name: str) -> bool:
    """Tells whether a safetensors header can hold a name. The header is UTF-8, and reserves one key."""
    return name != _METADATA and name.encode(errors="replace").decode() == name


def _lay_out(specs: Mapping[str, Spec], metadata: Mapping[str, str] | None) -> tuple[bytes, dict[str, int], int]:
    """Returns the header (empty if `metadata` is None), each tensor's offset in file order, and the file's size."""
    starts, end = {}, 0
    # The format allows no padding. Putting the widest dtypes first aligns every tensor.
    for name in sorted(specs, key=lambda name: -specs[name].itemsize):
        starts[name], end = end, end + specs[name].nbytes
    header = b""
    if metadata is not None:
        fields: dict[str, Any] = {
            _METADATA: {"format": "pt", "nvflare_tensor_stream": str(CHECKPOINT_VERSION), **metadata}
        }
        for name, spec in specs.items():
            span = [starts[name], starts[name] + spec.nbytes]
            shape = [*spec.shape[:-1], 2 * spec.shape[-1]] if _CODES[spec.dtype] == "F4" else list(spec.shape)
            fields[name] = {"dtype": _CODES[spec.dtype], "shape": shape, "data_offsets": span}
        text = json.dumps(fields).encode()
        text += b" " * (-(len(text) + _HEADER_LENGTH.size) % 64)
        header = _HEADER_LENGTH.pack(len(text)) + text
    return header, {name: len(header) + start for name, start in starts.items()}, len(header) + end


def dtype_of_code(code: str) -> str:
    """Returns torch's name for a safetensors dtype code, such as "BF16", or "" for an unknown code."""
    return _DTYPE_NAMES.get(code, "")


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_HEADER_LENGTH.size + 1)
    return start[_HEADER_LENGTH.size :] == b"{" or path.suffix.lower() == ".safetensors"


def _read_file(path: Path, scratch: Path) -> dict[str, Place]:
    if is_safetensors(path):
        return read_safetensors(path)
    state = read_state_dict(path)
    savable(state)
    return put_all(state, scratch)


class Header(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, Any]
    nbytes: int

    def place(self, name: str) -> tuple[int, int]:
        """Returns a tensor's start in the file, and its length."""
        start, stop = self.tensors[name]["data_offsets"]
        return self.nbytes + start, stop - start


def read_header(path: Path) -> Header:
    try:
        with safetensors.safe_open(path, "numpy"):  # the library checks the header; it does not give the offsets
            pass
    except safetensors.SafetensorError as error:
        raise ConfigError(f"{path} is not a whole safetensors file: {error}") from None
    with path.open("rb") as file:
        (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        header = parse_json(file.read(length), path)
    metadata = header.pop(_METADATA, None) or {}
    for name, entry in header.items():
        # An empty tensor has no bytes to limit its shape, but its strides still have to fit 64 bits.
        if len(entry["shape"]) > MAX_DIMENSIONS or math.prod(n or 1 for n in entry["shape"]) >= 1 << 58:
            raise ConfigError(f"{name!r} in {path} has the impossible shape {entry['shape']!s:.200}")
    return Header(metadata, header, _HEADER_LENGTH.size + length)


def read_safetensors(path: Path) -> dict[str, Place]:
    header = read_header(path)
    metadata, mapped, places = header.metadata, MappedFile(path, watch=True), {}
    for name, entry in header.tensors.items():
        if not is_dtype(dtype := dtype_of_code(entry["dtype"]), TORCH):
            raise ConfigError(f"{name!r} in {path} has the unsupported dtype {entry['dtype']}")
        shape = entry["shape"]
        if entry["dtype"] == "F4":
            if not shape or shape[-1] % 2:
                raise ConfigError(
                    f"{name!r} in {path} has rows of an odd number of fp4 values, which torch cannot hold"
                )
            shape[-1] //= 2
        places[name] = Place(mapped, header.place(name)[0], Spec(name, dtype, tuple(shape), TORCH))
    for first, *others in _ties(metadata, path):
        places.update({name: places[first] for name in others if _repeats(places.get(name), places.get(first))})
    # `safetensors.torch.save_model` leaves out tied names, and lists them in the metadata.
    tied = {
        name: places[kept] for name, kept in metadata.items() if kept in places and name.endswith(("weight", "bias"))
    }
    return {**places, **{name: place for name, place in tied.items() if name not in places}}


def _ties(metadata: Mapping[str, str], path: Path) -> Ties:
    name = f"the list of ties in {path}"
    ties = parse_json(metadata.get(_TIES, "[]"), name) if "nvflare_tensor_stream" in metadata else []
    if not (isinstance(ties, list) and all(isinstance(tied, list) and set(map(type, tied)) == {str} for tied in ties)):
        raise BadDocument(name, "is not a list of lists of names")
    return ties


def _repeats(place: Place | None, first: Place | None) -> bool:
    """Tells whether two places hold equal tensors.

    A listed tie needs this check: our header is written before the tensors, and sites may have trained them apart.
    """
    if not (place and first and place.spec.layout == first.spec.layout):
        return False
    nbytes = place.spec.nbytes
    return same_content(Snapshot(place.file, place.offset, nbytes), Snapshot(first.file, first.offset, nbytes), nbytes)


def _read_folder(folder: Path, scratch: Path) -> dict[str, Place]:
    if (weights := weights_file(folder)) is None:
        raise no_weights(folder)
    return _read_shards(weights, scratch)


def _read_shards(weights: Path, scratch: Path) -> dict[str, Place]:
    return {name: place for shard in shards_of(weights) for name, place in _read_file(shard, scratch).items()}


def _tied_head(folder: Path, places: Mapping[str, Place]) -> dict[str, Place]:
    """Returns the place of a custom language model's tied head, if it has one. transformers does not save that head."""
    config = read_object(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    generates = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    embeddings = [place for name, place in places.items() if name.endswith(_EMBEDDINGS)]
    if (
        generates
        and config.get("tie_word_embeddings", True)
        and len(embeddings) == 1
        and "lm_head.weight" not in places
    ):
        return {"lm_head.weight": embeddings[0]}
    return {}
