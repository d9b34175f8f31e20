"""Reads checkpoints without loading them, and writes safetensors files a step at a time."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import torch

from ..data import load_from_json
from ..errors import ConfigError, PayloadError
from ..store.folder import MappedFile
from ..wire.plan import spans
from ..wire.tensors import NUMPY, TORCH, Spec, TensorBytes, is_dtype, is_tensor
from .mapped import STEP_BYTES, Place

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
        name: replace(place, spec=replace(place.spec, kind=NUMPY))
        if as_numpy and place.spec.dtype in _NUMPY_DTYPES
        else place
        for name, place in places.items()
    }


def write_checkpoint(path: Path, weights: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Replaces `path` only once the new file is whole and on the disk. A tied tensor is written under each name."""
    sources = []
    for name, value in weights.items():
        source = TensorBytes(name, value) if isinstance(name, str) and is_tensor(value) else None
        if source is None or source.spec.dtype not in _CODES:
            found = source.spec.dtype if source else type(value).__name__
            raise PayloadError(f"cannot save {name!r} ({found}): safetensors holds a flat dict of numeric tensors")
        sources.append(source)
    header: dict[str, Any] = dict.fromkeys(["__metadata__", *weights])
    header["__metadata__"] = {"format": "pt", "nvflare_tensor_stream": str(CHECKPOINT_VERSION), **metadata}
    sources.sort(key=lambda source: -source.spec.itemsize)  # the format allows no padding; this aligns every tensor
    end = 0
    for source in sources:
        spec, start, end = source.spec, end, end + source.nbytes
        header[spec.name] = {"dtype": _CODES[spec.dtype], "shape": list(spec.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + _HEADER_LENGTH.size) % 64)

    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(_HEADER_LENGTH.pack(len(text)) + text)
            for source in sources:
                for span in spans(source.nbytes, 8 * STEP_BYTES):
                    file.write(source.read(*span).data)
                    if span[1] >= STEP_BYTES and hasattr(os, "posix_fadvise"):
                        # The disk starts now, not at the fsync, and what it has written leaves the cache.
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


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


def _read_safetensors(path: Path) -> dict[str, Place]:
    try:
        with safetensors.safe_open(path, "numpy"):  # the library checks the header; it does not give the offsets
            pass
    except safetensors.SafetensorError as error:
        raise ConfigError(f"{path} is not a whole safetensors file: {error}") from None
    with path.open("rb") as file:
        (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    mapped, places = MappedFile(path), {}
    for name, entry in header.items():
        if not is_dtype(dtype := _DTYPES.get(entry["dtype"], ""), TORCH):
            raise ConfigError(f"{name!r} in {path} has the unsupported dtype {entry['dtype']}")
        offset = _HEADER_LENGTH.size + length + entry["data_offsets"][0]
        places[name] = Place(mapped, offset, Spec(name, dtype, tuple(entry["shape"]), TORCH))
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
