"""Describes tensors and arrays, reads them as bytes in row-major order, and rebuilds them from those bytes.

torch is imported only once there is a torch tensor, since a trainer's process may have no use for it.
"""

from __future__ import annotations

import ast
import math
import sys
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..codecs.base import FLOATS, Bytes, Form, Memory, Readable, spans
from ..errors import PayloadError
from .devices import MOST_COPIED_BYTES, copy_to_host, wait_for

if TYPE_CHECKING:
    import torch

TORCH, NUMPY, SCALAR = "torch", "numpy", "scalar"
MAX_DTYPE_CHARS = 1024
WEIGHTS_PREFIX = "DXO/data/"
SHARDED = (
    "a DTensor, of which this rank has only a shard; on every rank, call receive(model) and send(model, ...) of "
    "nvflare_tensor_stream.client"
)

_NUMPY_TYPES = (np.ndarray, np.number, np.bool_)
_SAME_WIDTH = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


@dataclass(slots=True, unsafe_hash=True)
class Spec:
    """A tensor's description, without its values. It is never changed. `name` is the tensor's path in the payload."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    kind: str
    itemsize: int = field(init=False, compare=False)
    count: int = field(init=False, compare=False)
    nbytes: int = field(init=False, compare=False)
    form: Form = field(init=False, compare=False)

    def __post_init__(self) -> None:
        self.itemsize, self.count, self.nbytes, self.form = _measure(self.dtype, self.shape, self.kind)

    @property
    def layout(self) -> tuple[str, tuple[int, ...]]:
        """The dtype and shape, which are equal for two tensors whose bytes line up, whether torch or NumPy."""
        return self.dtype, self.shape

    @property
    def key(self) -> str:
        """The name as users know it."""
        return self.name.removeprefix(WEIGHTS_PREFIX)

    def wrap(self, data: Bytes) -> Any:
        """Returns the tensor that `data` holds. The tensor shares the memory of `data`."""
        if self.kind == TORCH:
            import torch

            dtype = _torch_dtypes()[self.dtype]
            if not data.size:
                return torch.empty(self.shape, dtype=dtype, device="cpu")
            flat = torch.frombuffer(data, dtype=dtype)
            return flat if len(self.shape) == 1 else flat.reshape(self.shape).detach()
        array: NDArray[Any] = np.ndarray(self.shape, numpy_dtype(self.dtype), buffer=data)
        return array[()] if self.kind == SCALAR else array


class TensorBytes:
    """Reads a range of a tensor's bytes, copying no more than that range, whatever its strides or device."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.spec = describe(name, tensor)
        self.nbytes = self.spec.nbytes
        self.tensor = tensor
        self.flat: Bytes | None = None  # all the tensor's bytes, if they lie in order in this process's memory
        if self.spec.kind == TORCH:
            wait_for(tensor)
            if tensor.is_conj() or tensor.is_neg():
                self._view = tensor.detach()
            else:
                # Integers of the same width copy bit for bit, and torch can copy them on every device.
                plain = tensor.detach() if tensor.requires_grad else tensor
                self._view = plain.view(_torch_dtypes()[_SAME_WIDTH.get(self.spec.itemsize, self.spec.dtype)])
                if self.nbytes and tensor.is_cpu and tensor.is_contiguous():
                    self.flat = self._view.as_strided((self.spec.count,), (1,)).numpy().view(np.uint8)
        else:
            self._view = np.asarray(tensor)
            if self.nbytes and self._view.flags.c_contiguous:
                self.flat = self._view.reshape(-1).view(np.uint8)

    def memory(self) -> Hashable:
        """Returns a key that is equal for two tensors only if they are the same view of the same memory."""
        tensor, spec = self._view, self.spec
        if not self.nbytes or spec.kind == SCALAR:
            return object()
        if spec.kind == TORCH:
            return spec.layout, tensor.device, tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return spec.layout, tensor.__array_interface__["data"][0], tensor.strides

    def on_host(self) -> Readable:
        """Returns a reader that suits several passes: a tensor on another device is copied whole, once."""
        return self if self.spec.kind != TORCH or self.tensor.is_cpu else Memory(self._copy(0, self.spec.count))

    def read(self, offset: int, length: int) -> Bytes:
        if self.flat is not None:
            return self.flat[offset : offset + length]
        width = self.spec.itemsize
        first, stop = offset // width, -(-(offset + length) // width)
        return self._copy(first, stop)[offset - first * width :][:length]

    def _copy(self, first: int, stop: int) -> Bytes:
        width = self.spec.itemsize
        data, at = np.empty((stop - first) * width, np.uint8), 0
        for start, count in spans(stop - first, max(MOST_COPIED_BYTES // width, 1)):
            for block in _blocks(self._view, first + start, first + start + count):
                out = data[at : at + math.prod(block.shape) * width]
                if self.spec.kind == TORCH:
                    copy_to_host(block, out)
                else:
                    out[:] = np.ascontiguousarray(block).reshape(-1).view(np.uint8)
                at += len(out)
        return data


def is_tensor(value: Any) -> bool:
    return is_torch(value) or isinstance(value, _NUMPY_TYPES)


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sharded(value: Any) -> bool:
    """Tells whether a value is a `DTensor`."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def widened(value: Any) -> Any:
    """Returns a tensor of a float dtype that NumPy lacks as fp32, and any other value as it is."""
    narrow = is_torch(value) and str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
    return value.float() if narrow else value


def describe(name: str, tensor: Any) -> Spec:
    """Returns the `Spec` of a tensor or an array. Raises `PayloadError` for one that cannot be carried."""
    if is_torch(tensor):
        dtype, kind, problem = str(tensor.dtype).removeprefix("torch."), TORCH, _torch_problem(tensor)
    else:
        dtype, kind = _numpy_name(tensor.dtype), NUMPY if isinstance(tensor, np.ndarray) else SCALAR
        problem = None
        if isinstance(tensor, np.ma.MaskedArray):
            problem = "a masked array; send its data and its mask"
        elif not is_dtype(dtype, kind) or numpy_dtype(dtype) != tensor.dtype:
            problem = f"an array of dtype {tensor.dtype}; convert it to a numeric NumPy dtype or a torch tensor"
    if problem:
        raise PayloadError(f"cannot carry {name.removeprefix(WEIGHTS_PREFIX)!r}: it is {problem}")
    return Spec(name, dtype, tuple(tensor.shape), kind)


def is_dtype(name: str, kind: str) -> bool:
    if kind == TORCH:
        return name in _torch_dtypes()
    try:
        dtype = numpy_dtype(name)
    except Exception:  # NumPy's parser raises many types on arbitrary text
        return False
    return not dtype.hasobject and dtype.subdtype is None and dtype.itemsize > 0


@lru_cache(maxsize=256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    if len(name) > MAX_DTYPE_CHARS:
        raise ValueError("dtype description too long")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return np.lib.format.descr_to_dtype(ast.literal_eval(name)) if name.startswith("[") else np.dtype(name)


@lru_cache(maxsize=1024)
def _measure(dtype: str, shape: tuple[int, ...], kind: str) -> tuple[int, int, int, Form]:
    """Returns the item size, count, bytes and form. It is cached, since even a large model has few distinct shapes."""
    itemsize, count = (_torch_dtypes()[dtype] if kind == TORCH else numpy_dtype(dtype)).itemsize, math.prod(shape)
    width = itemsize if itemsize in (2, 4, 8) else 1
    form = Form(dtype, shape) if dtype in FLOATS else Form(f"bytes{width}", (count * itemsize // width,))
    return itemsize, count, count * itemsize, form


@cache
def _torch_dtypes() -> dict[str, torch.dtype]:
    import torch

    named = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    return {name.removeprefix("torch."): dtype for name, dtype in named.items() if not name.startswith("torch.q")}


def _numpy_name(dtype: np.dtype[Any]) -> str:
    """Returns a dtype's name: torch's where torch has the dtype, so that a tensor can be compared with an array."""
    if dtype.kind in "biufc" and dtype.isnative:
        return dtype.name
    return repr(dtype.descr) if dtype.names else dtype.str


def _torch_problem(tensor: torch.Tensor) -> str | None:
    import torch

    if is_sharded(tensor):
        return SHARDED
    if tensor.is_nested:
        return "a nested tensor; send its parts as a list"
    if tensor.layout != torch.strided:
        return "a sparse tensor; call to_dense(), or send its indices and values"
    if tensor.is_quantized:
        return "a quantized tensor; call dequantize(), or send int_repr() and its scale"
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "a tensor with no values yet; load or initialise it first"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}; convert it to a plain tensor"
    if tensor.numel() and not _has_memory(tensor):
        return "a tensor with no memory of its own, such as a lazy or freed one; gather it, or copy it to the CPU"
    return None


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.element_size())
    except RuntimeError:
        return False


def _blocks(tensor: Any, first: int, stop: int) -> Iterator[Any]:
    """Yields views that together hold elements `first` to `stop` of the flattened tensor."""
    if tensor.ndim <= 1:
        yield tensor[first:stop] if tensor.ndim else tensor
        return
    row = math.prod(tensor.shape[1:])
    while first < stop:
        index, within = divmod(first, row)
        if within or stop - first < row:
            taken = min(row - within, stop - first)
            yield from _blocks(tensor[index], within, within + taken)
        else:
            taken = (stop - first) // row * row
            yield tensor[index : index + taken // row]
        first += taken
