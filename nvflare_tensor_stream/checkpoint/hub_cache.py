"""A model in a site's own Hugging Face Hub cache, as a source of the tensors that a job would otherwise send.

Nothing is fetched, written or trusted: a tensor counts only if its bytes have the hash that the server gave.
"""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ..codecs.base import PIECE_VALUES, Readable, Writable, spans
from ..errors import TensorStreamError
from ..options import DTYPES, is_hub_name
from ..scratch.blobs import Extent
from ..scratch.folder import DiskFile, keeping_files_open
from ..tensors.spec import Spec, TensorBytes, is_tensor
from .contents import shards_of, weights_file

log = logging.getLogger(__name__)


class _Saved(NamedTuple):
    spec: Spec
    data: Readable


class CachedModel:
    """The tensors of one cached revision of a model. The job may send them under other names, and in another dtype."""

    def __init__(self, weights: Path) -> None:
        self._by_shape: dict[tuple[int, ...], list[_Saved]] = defaultdict(list)
        for saved in (saved for shard in shards_of(weights) for saved in _tensors_in(shard)):
            self._by_shape[saved.spec.shape].append(saved)
        self._unread: dict[Hashable, dict[str, _Saved]] = {}  # the tensors not yet hashed, by wanted layout and name
        self._by_hash: dict[bytes, _Saved] = {}

    @keeping_files_open()
    def load(self, content: bytes, spec: Spec, out: Writable) -> bool:
        """Fills `out` with the tensor whose hash is `content`. Returns False if there is none; `out` is then junk."""
        if spec.layout not in self._unread:
            alike = (each for each in self._by_shape.get(spec.shape, ()) if _converts(each.spec.dtype, spec.dtype))
            self._unread[spec.layout] = {each.spec.name: each for each in alike}
        unread = self._unread[spec.layout]
        # A file often lacks the model's prefix. Trying the name first spares a second reading of each tensor.
        named = unread.pop(spec.key, None) or unread.pop(spec.key.partition(".")[2], None)
        if named and self._read(named, spec.dtype, out) == content:
            return True
        while unread and content not in self._by_hash:
            self._read(unread.popitem()[1], spec.dtype, None)
        found = self._by_hash.get(content)
        fits = found and found.spec.count == spec.count and _converts(found.spec.dtype, spec.dtype)
        return bool(found and fits and self._read(found, spec.dtype, out) == content)

    def _read(self, saved: _Saved, dtype: str, out: Writable | None) -> bytes:
        """Returns the hash of a tensor in `dtype`, and copies those bytes to `out`. The hash is empty on an error."""
        from .converted import cast

        digest, size, end = blake3(), saved.spec.itemsize, 0
        try:
            pieces = (
                saved.data.read(first * size, count * size) for first, count in spans(saved.spec.count, PIECE_VALUES)
            )
            for piece in (cast(piece, saved.spec.dtype, dtype) for piece in pieces):
                digest.update(piece.data)
                if out:
                    out.write(end, piece)
                end += len(piece)
        except OSError:  # an error of the working folder shows again in the download
            return b""
        self._by_hash[digest.digest()] = saved
        return digest.digest()


def cached_revisions(name: str) -> list[CachedModel]:
    """Returns the revisions of a model whose weights are in the Hub's cache. An unreadable one is passed over."""
    if not is_hub_name(name) or find_spec("huggingface_hub") is None:
        return []
    from huggingface_hub import constants

    snapshots = Path(
        constants.HF_HUB_CACHE, constants.REPO_ID_SEPARATOR.join(("models", *name.split("/"))), "snapshots"
    )
    revisions: dict[Path, CachedModel] = {}
    with contextlib.suppress(OSError):
        for folder in sorted(snapshots.iterdir(), key=lambda folder: -folder.lstat().st_mtime_ns):
            try:
                # Revisions with the same weights are links to one file.
                if (weights := weights_file(folder)) and (first := shards_of(weights)[0].resolve()) not in revisions:
                    revisions[first] = CachedModel(weights)
            except (TensorStreamError, OSError, IndexError) as error:
                log.info("passed over %s in the Hub's cache: %s", folder, error)
    return list(revisions.values())


def _tensors_in(path: Path) -> Iterator[_Saved]:
    from .files import read_safetensors
    from .pickled import read_state_dict

    if path.suffix == ".safetensors":
        file = DiskFile(path, path.stat().st_size)
        for name, place in read_safetensors(path).items():
            if name == place.spec.name:
                yield _Saved(place.spec, Extent(file, place.offset, place.spec.nbytes))
    else:
        tensors = (TensorBytes(name, value) for name, value in read_state_dict(path).items() if is_tensor(value))
        yield from (_Saved(tensor.spec, tensor) for tensor in tensors)


def _converts(dtype: str, wanted: str) -> bool:
    return dtype == wanted or (dtype in DTYPES and wanted in DTYPES)
