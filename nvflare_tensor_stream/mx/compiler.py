"""Turns a loop of `loops.py` into a numba function for one format and dtype, cached on disk where that is possible."""

from __future__ import annotations

import functools
import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from . import formats, loops, vectors

READ = types.Array(types.uint8, 1, "C", readonly=True)
WRITE = types.Array(types.uint8, 1, "C")
# This table says whether each loop reads or writes each of its buffers, in order.
_BUFFERS = {
    "encode": (READ, WRITE, WRITE),
    "decode": (READ, READ, WRITE),
    "add": (READ, READ, READ, READ, WRITE),
    "subtract": (READ, READ, WRITE),
    "settle": (READ, READ, READ, WRITE),
    "apply": (READ, READ, WRITE),
}
# This table says how many numbers a loop returns. The other loops return nothing.
_RESULTS = {"subtract": 3, "settle": 1}
_compiling = threading.Lock()
_variants: dict[str, Callable[..., Any]] = {}


@functools.cache
def kernel(loop: str, format: str, dtype: str, rule: str = "best") -> Callable[..., Any]:
    """Returns a compiled loop, which takes a block count and its buffers as byte arrays, and releases the GIL."""
    variant = f"{loop}.{format}.{dtype}.{rule}"

    def three(blocks: Any, a: Any, b: Any, c: Any) -> Any:
        return _emit(variant, blocks, (a, b, c))

    def four(blocks: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        return _emit(variant, blocks, (a, b, c, d))

    def five(blocks: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
        return _emit(variant, blocks, (a, b, c, d, e))

    function: Any = {3: three, 4: four, 5: five}[len(_BUFFERS[loop])]
    return compiled_variant(function, variant.replace(".", "_"), (types.intp, *_BUFFERS[loop]))


def compiled_variant(function: Any, name: str, signature: Any) -> Callable[..., Any]:
    """Compiles a function that emits one variant of a loop, once for each name, however many threads ask."""
    with _compiling:
        if name not in _variants:
            # numba names cache files after the function and numbers a function's variants without a lock, so two
            # processes could file different code under one number. With its own name, each has just one variant.
            function.__qualname__ = f"{name}_{_fingerprint()}"
            _variants[name] = compiled(signature)(function)
        return _variants[name]


def compiled(signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that compiles a function at once, for this one signature. The function releases the GIL."""

    def compile_it(function: Callable[..., Any]) -> Any:
        try:
            return njit(signature, nogil=True, cache=True, **options)(function)
        except Exception as error:  # no writable folder, a full disk or a damaged file; any other error comes again
            logging.getLogger(__name__).debug("compiling %s without a cache: %s", function.__qualname__, error)
            return njit(signature, nogil=True, **options)(function)

    return compile_it


@functools.cache
def _fingerprint() -> str:
    """Returns a hash of the CPU's name and the modules that shape the code, as numba watches only one file."""
    digest = hashlib.sha256(llvmlite.binding.get_host_cpu_name().encode())
    for module in (formats, loops, vectors):
        digest.update(Path(str(module.__file__)).read_bytes())
    return digest.hexdigest()[:12]


def buffers_of(context: Any, builder: Any, kinds: Any, arrays: Any) -> list[vectors.Buffer]:
    """Returns a `Buffer` for each array in a tuple, which numba hands to an intrinsic with the arrays' types."""
    values = cgutils.unpack_tuple(builder, arrays)
    given = [context.make_array(kind)(context, builder, value) for kind, value in zip(kinds, values, strict=True)]
    return [vectors.Buffer(builder, array.data, array.nitems) for array in given]


def _type_loop(typing_context: Any, variant: Any, blocks: Any, arrays: Any) -> Any:
    if not isinstance(variant, types.StringLiteral):
        return None
    loop, format, dtype, rule = variant.literal_value.split(".")
    result = types.UniTuple(types.float64, _RESULTS[loop]) if loop in _RESULTS else types.none

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffers = buffers_of(context, builder, arrays, args[2])
        sums = getattr(loops, loop)(builder, formats.FORMATS[format], formats.DTYPES[dtype], rule, args[1], *buffers)
        if sums is None:
            return context.get_dummy_value()
        return context.make_tuple(builder, result, [builder.extract_element(s.value, vectors.I32(0)) for s in sums])

    return result(variant, blocks, arrays), generate


_emit: Any = intrinsic(prefer_literal=True)(_type_loop)
