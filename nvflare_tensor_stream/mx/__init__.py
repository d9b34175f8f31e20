"""Tensors in the OCP Microscaling (MX) formats, and the kernels that pack them. Start at `tensor.py`.

numba is imported only when a CPU tensor is first packed or unpacked.
"""

from .params import from_params, to_params
from .tensor import MXTensor, quantize
from .utils import (
    get_logger,
    get_uniform_random_number,
    pack_uint4,
    set_seed,
    tensor_size_fp4x2_to_hp,
    tensor_size_hp_to_fp4x2,
    unpack_uint4,
)

__all__ = [
    "MXTensor",
    "from_params",
    "get_logger",
    "get_uniform_random_number",
    "pack_uint4",
    "quantize",
    "set_seed",
    "tensor_size_fp4x2_to_hp",
    "tensor_size_hp_to_fp4x2",
    "to_params",
    "unpack_uint4",
]
