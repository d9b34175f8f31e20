"""Reads checkpoints without loading them, and writes safetensors files a piece at a time."""

from __future__ import annotations

import contextlib
import json
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from ..codecs.base import Bytes, spans
from ..data import load_from_json
from ..errors import ConfigError, PayloadError
from ..protocol.tensors import NUMPY, TORCH, Spec, TensorBytes, describe, is_dtype, is_tensor
from .folder import DiskFile, Folder, Use
from .mapped import Place, places_of
from .mapping import MappedFile

CHECKPOINT_VERSION = 1

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_NUMPY_DTYPES = {dtype for dtype in _CODES if not dtype.startswith(("bfloat", "float8"))}
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "shared.weight")
_HEADER_LENGTH = struct.Struct("<Q")
_RUN_BYTES = 64 << 10
_WRITE_BYTES = 4 << 20
# The key under which a `MappedFile` notes the offset and layout of each name, if it is a whole checkpoint.
_CHECKPOINT = "checkpoint"


def read_checkpoint(path: Path, scratch: Path, *, as_numpy: bool) -> dict[str, Place]:
    """Where each tensor lies. A .pt file is first rewritten as safetensors at `scratch`, which is then unlinked."""
    if path.is_dir():
        places = _read_folder(path, scratch)
    elif path.is_file():
        places = _read_file(path, scratch)
    else:
        raise ConfigError(f"the checkpoint {path} does not exist on the server")
    if not places:
        raise ConfigError(f"the checkpoint {path} holds no tensors")
    return {
        name: place._replace(spec=replace(place.spec, kind=NUMPY))
        if as_numpy and place.spec.dtype in _NUMPY_DTYPES
        else place
        for name, place in places.items()
    }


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
        """Each is a tensor's name, an offset in it, and bytes. Small ones that lie side by side share a call."""
        start, run = 0, bytearray()
        for name, offset, data in pieces:
            at = self._offsets[name] + offset
            if at != start + len(run) or len(run) >= _RUN_BYTES:
                self._write(start, run)
                start, run = at, bytearray()
            if len(data) >= _RUN_BYTES:
                self._write(at, data)
            else:
                run += data.data
        self._write(start, run)

    def _write(self, start: int, data: Any) -> None:
        self._file.write(start, data)
        if self._is_checkpoint and start // _WRITE_BYTES < (block := (start + len(data)) // _WRITE_BYTES):
            self._file.start_flush((block - 1) * _WRITE_BYTES, _WRITE_BYTES)

    def places(self) -> dict[str, Place]:
        mapped = MappedFile(self._file)
        if self._is_checkpoint:
            mapped.notes[_CHECKPOINT] = [(name, self._offsets[name], spec.layout) for name, spec in self._specs.items()]
        return {name: Place(mapped, self._offsets[name], spec) for name, spec in self._specs.items()}


def write_checkpoint(path: Path, weights: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Replaces `path` only once the new file is whole and on the disk. A tied tensor is written under each name.

    Weights that are an untouched `ModelFile` on the same file system are linked, with that file's own metadata.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # what a kill left may be a link, which must not be written through
        if not _link(weights, partial):
            _write(weights, metadata, partial)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def _link(weights: Mapping[str, Any], path: Path) -> bool:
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
    """Raises for a model that no checkpoint can hold."""
    tensors = {}
    for name, value in weights.items():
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
                    # The disk starts now, not at the fsync, and what it has written leaves the cache.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _can_save(name: Any, spec: Spec) -> bool:
    return isinstance(name, str) and spec.dtype in _CODES


def _lay_out(specs: Mapping[str, Spec], metadata: Mapping[str, str] | None) -> tuple[bytes, dict[str, int], int]:
    """The header, each tensor's offset in the order of the file, and the file's size. No metadata, no header."""
    starts, end = {}, 0
    # The format allows no padding. The widest first aligns every tensor.
    for name in sorted(specs, key=lambda name: -specs[name].itemsize):
        starts[name], end = end, end + specs[name].nbytes
    header = b""
    if metadata is not None:
        fields: dict[str, Any] = {
            "__metadata__": {"format": "pt", "nvflare_tensor_stream": str(CHECKPOINT_VERSION), **metadata}
        }
        for name, spec in specs.items():
            span = [starts[name], starts[name] + spec.nbytes]
            fields[name] = {"dtype": _CODES[spec.dtype], "shape": list(spec.shape), "data_offsets": span}
        text = json.dumps(fields).encode()
        text += b" " * (-(len(text) + _HEADER_LENGTH.size) % 64)
        header = _HEADER_LENGTH.pack(len(text)) + text
    return header, {name: len(header) + start for name, start in starts.items()}, len(header) + end


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_file(path: Path, scratch: Path) -> dict[str, Place]:
    with path.open("rb") as file:
        start = file.read(_HEADER_LENGTH.size + 1)
    if start[_HEADER_LENGTH.size :] == b"{" or path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except Exception as error:  # torch raises many types, with advice to turn the safety off
        raise ConfigError(
            f"{path} is neither a safetensors file nor a state dict that loads without running code "
            f"({type(error).__name__}). Save it with torch.save(model.state_dict(), path)"
        ) from None
    for wrapper in ("model", "state_dict", "model_state_dict"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict):
        raise ConfigError(f"{path} holds a {type(state).__name__}, not a state dict")
    write_checkpoint(scratch, state, {})
    try:
        return _read_safetensors(scratch)
    finally:
        scratch.unlink()


class Header(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, Any]
    nbytes: int

    def place(self, name: str) -> tuple[int, int]:
        """A tensor's start in the file, and its length."""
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
        header = json.loads(file.read(length))
    return Header(header.pop("__metadata__", None) or {}, header, _HEADER_LENGTH.size + length)


def _read_safetensors(path: Path) -> dict[str, Place]:
    header = read_header(path)
    metadata, mapped, places = header.metadata, MappedFile(path), {}
    for name, entry in header.tensors.items():
        if not is_dtype(dtype := _DTYPES.get(entry["dtype"], ""), TORCH):
            raise ConfigError(f"{name!r} in {path} has the unsupported dtype {entry['dtype']}")
        places[name] = Place(mapped, header.place(name)[0], Spec(name, dtype, tuple(entry["shape"]), TORCH))
    # `safetensors.torch.save_model` leaves out tied names, and lists them in the metadata.
    tied = {
        name: places[kept] for name, kept in metadata.items() if kept in places and name.endswith(("weight", "bias"))
    }
    return {**places, **{name: place for name, place in tied.items() if name not in places}}


def _read_folder(folder: Path, scratch: Path) -> dict[str, Place]:
    for stem in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{stem}.index.json"
        if index.is_file():
            shards = dict.fromkeys(Path(name).name for name in load_from_json(index).get("weight_map", {}).values())
        elif (folder / stem).is_file():
            shards = {stem: None}
        else:
            continue
        places: dict[str, Place] = {}
        for shard in shards:
            if not (folder / shard).is_file():
                raise ConfigError(f"{index} lists the shard {shard}, which is missing")
            places.update(_read_file(folder / shard, scratch))
        return {**places, **_tied_head(folder, places)}
    raise ConfigError(f"{folder} has no model.safetensors, model.safetensors.index.json or pytorch_model.bin")


def _tied_head(folder: Path, places: Mapping[str, Place]) -> dict[str, Place]:
    """transformers does not save a language model's tied head, but the state dict that clients load has it."""
    config = load_from_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    generates = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    embeddings = [place for name, place in places.items() if name.endswith(_EMBEDDINGS)]
    if (
        generates
        and config.get("tie_word_embeddings", True)
        and len(embeddings) == 1
        and "lm_head.weight" not in places
    ):
        return {"lm_head.weight": embeddings[0]}
    return {}
