"""MX packing in torch operations, for tensors on an accelerator. The bytes equal the CPU kernels'.

Work goes a slice at a time, so the temporaries stay small beside the tensor, and nothing is read back to the host.
"""

from __future__ import annotations

import torch

from .formats import BLOCK, NAN_SCALE, SCALE_BIAS, Dtype, Format, element_values, scale_values
from .utils import pack_uint4, unpack_uint4

_SLICE_BLOCKS = 1 << 16
_WORD_BITS = 24  # four 6-bit elements, or three bytes


def encode(
    spec: Format, dtype: Dtype, flat: torch.Tensor, elements: torch.Tensor, scales: torch.Tensor, rule: str
) -> None:
    for start in range(0, scales.numel(), _SLICE_BLOCKS):
        stop = start + _SLICE_BLOCKS
        values = flat[start * BLOCK : stop * BLOCK].float()
        values = torch.nn.functional.pad(values, (0, -values.numel() % BLOCK)).view(-1, BLOCK)
        codes, scale = _quantize(spec, dtype, values, rule)
        packed = pack_uint4(codes, low_first=True, check=False) if spec.bits == 4 else _regroup(codes, spec.bits, 8)
        elements[start:stop], scales[start:stop] = packed, scale[:, 0]


def decode(spec: Format, elements: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    element_table = torch.from_numpy(element_values(spec)).float().to(out.device)
    scale_table = torch.from_numpy(scale_values()).float().to(out.device)
    for start in range(0, scales.numel(), _SLICE_BLOCKS):
        stop = start + _SLICE_BLOCKS
        packed = elements[start:stop]
        codes = unpack_uint4(packed, low_first=True).int() if spec.bits == 4 else _regroup(packed.int(), 8, spec.bits)
        values = element_table[codes] * scale_table[scales[start:stop, None].int()]
        part = out[start * BLOCK : stop * BLOCK]
        part.copy_(values.view(-1)[: part.numel()])


def _quantize(spec: Format, dtype: Dtype, values: torch.Tensor, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    exponent = (values.view(torch.int32) & 0x7FFFFFFF).amax(dim=1, keepdim=True) >> 23
    scale = (exponent - spec.max_exponent).clamp(min=0)
    has_room = exponent < dtype.max_exponent + SCALE_BIAS
    scaled = values * ((2 * SCALE_BIAS - scale) << 23).clamp(min=1 << 22).view(torch.float32)
    codes, rounded = _round(spec, scaled, has_room)

    if rule == "best":
        wider, wider_rounded = _round(spec, scaled * 0.5, has_room)
        near, far = rounded - scaled, wider_rounded * 2 - scaled
        gain = near * near - far * far
        while gain.shape[1] > 1:  # `sum` would choose its own order, and close calls would fall differently
            gain = torch.add(*gain.chunk(2, dim=1))
        step_up = (gain > 0) & has_room
        codes, scale = torch.where(step_up, wider, codes), scale + step_up

    not_finite = exponent == 255
    return codes.masked_fill(not_finite, 0), scale.masked_fill(not_finite, NAN_SCALE)


def _round(spec: Format, scaled: torch.Tensor, has_room: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes and values of the nearest elements."""
    if spec.integer:
        steps = (scaled * 2**spec.mantissa_bits).round().clamp(max=127).maximum(-127.0 - has_room.float())
        return steps.int() & 0xFF, steps * 2.0**-spec.mantissa_bits
    magnitude = scaled.abs().clamp(max=spec.largest)
    binade = (magnitude.view(torch.int32) >> 23).clamp(min=spec.min_exponent + 127)
    spacing = ((binade - spec.mantissa_bits) << 23).view(torch.float32)
    steps = (magnitude / spacing).round()
    codes = steps.int() + ((binade - spec.min_exponent - 127) << spec.mantissa_bits)
    return codes | (scaled.signbit().int() << (spec.bits - 1)), (steps * spacing).copysign(scaled)


def _regroup(fields: torch.Tensor, bits: int, new_bits: int) -> torch.Tensor:
    """Reads each row as one little-endian string of `bits`-wide fields, and cuts it into `new_bits`-wide ones."""
    if bits == new_bits:
        return fields
    shifts, new_shifts = (
        torch.arange(0, _WORD_BITS, step, dtype=torch.int32, device=fields.device) for step in (bits, new_bits)
    )
    words = (fields.reshape(len(fields), -1, len(shifts)) << shifts).sum(dim=2, keepdim=True, dtype=torch.int32)
    return ((words >> new_shifts) & ((1 << new_bits) - 1)).flatten(1)
