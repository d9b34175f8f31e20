"""Measures what a task or a result still holds when NVFlare sends it, such as ciphertexts."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any

from nvflare.apis.dxo import MetaKey
from nvflare.apis.shareable import Shareable
from nvflare.fuel.utils import fobs

from ...errors import PayloadError
from ...journal import CIPHERTEXTS, TENSORS, VALUES
from ...tensors.spec import is_tensor
from ...tensors.tree import Path, children
from .envelope import KEY, content_of

# Every message has a few names and numbers. Fewer bytes than this are not worth a record.
_LEAST_BYTES = 16 << 10
# A shorter string is a name, or marks the place of a streamed tensor.
_SHORT_CHARS = 64
_NUMBER_BYTES = 9
_HOMOMORPHIC = "CKKS"  # how NVFlare's encrypting filter marks a DXO


def bypassing(shareable: Shareable) -> tuple[int, str] | None:
    """Returns about how many bytes are not streamed, and what most of them are. Returns None if they are few."""
    envelope, sizes = shareable.get(KEY), Counter[str]()
    content = envelope.get("skeleton") if isinstance(envelope, dict) else content_of(shareable)
    with contextlib.suppress(PayloadError):
        _add_up(content, (), sizes)
    if sizes.total() < _LEAST_BYTES:
        return None
    match content:
        case {"DXO": {"meta": {MetaKey.PROCESSED_ALGORITHM: str(algorithm)}}} if algorithm == _HOMOMORPHIC:
            return sizes.total(), CIPHERTEXTS
    return sizes.total(), sizes.most_common(1)[0][0]


def _add_up(node: Any, path: Path, sizes: Counter[str]) -> None:
    if isinstance(node, str | bytes | bytearray | memoryview):
        sizes[VALUES] += len(node) if len(node) > _SHORT_CHARS else 0
    elif isinstance(node, int | float | None):
        sizes[VALUES] += _NUMBER_BYTES
    elif isinstance(node, list) and node and isinstance(node[0], int | float):
        sizes[VALUES] += _NUMBER_BYTES * len(node)
    elif is_tensor(node):
        sizes[TENSORS] += node.nbytes
    elif (inside := children(node, path)) is not None:
        for key, child in inside:
            _add_up(child, (*path, key), sizes)
    elif not type(node).__module__.startswith("nvflare."):  # NVFlare's own may stand for data that is still to come
        with contextlib.suppress(Exception):  # NVFlare reports a value that it cannot send
            sizes[VALUES] += len(fobs.dumps(node))
