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

_READ = types.Array(types.uint8, 1, "C", readonly=True)
_WRITE = types.Array(types.uint8, 1, "C")
# This table says whether each loop reads or writes each of its buffers, in order.
_BUFFERS = {
    "encode": (_READ, _WRITE, _WRITE),
    "decode": (_READ, _READ, _WRITE),
    "add": (_READ, _READ, _READ, _READ, _WRITE),
    "subtract": (_READ, _READ, _WRITE),
    "settle": (_READ, _READ, _READ, _WRITE),
    "apply": (_READ, _READ, _WRITE),
}
# This table says how many numbers a loop returns. The other loops return nothing.
_RESULTS = {"subtract": 3, "settle": 1}
_compiling = threading.Lock()


@functools.cache
def kernel(loop: str, format: str, dtype: str, rule: str = "best") -> Callable[..., Any]:
    """Returns a compiled loop, which takes a block count and its buffers as byte arrays, and releases the GIL."""
    with _compiling:
        return _compile(loop, format, dtype, rule)


@functools.cache
def _compile(loop: str, format: str, dtype: str, rule: str) -> Callable[..., Any]:
    variant = f"{loop}.{format}.{dtype}.{rule}"

    def three(blocks: Any, a: Any, b: Any, c: Any) -> Any:
        return _emit(variant, blocks, (a, b, c))

    def four(blocks: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        return _emit(variant, blocks, (a, b, c, d))

    def five(blocks: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
        return _emit(variant, blocks, (a, b, c, d, e))

    function: Any = {3: three, 4: four, 5: five}[len(_BUFFERS[loop])]
    # numba names cache files after the function and numbers a function's variants without a lock, so two
    # processes could file different code under one number. With its own name, each function has just one variant.
    function.__qualname__ = f"{variant.replace('.', '_')}_{_fingerprint()}"
    return compiled((types.intp, *_BUFFERS[loop]))(function)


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
    """Returns a hash of the CPU's name and the modules that shape the code, since numba watches only this file."""
    digest = hashlib.sha256(llvmlite.binding.get_host_cpu_name().encode())
    for module in (formats, loops, vectors):
        digest.update(Path(str(module.__file__)).read_bytes())
    return digest.hexdigest()[:12]


def _type_loop(typing_context: Any, variant: Any, blocks: Any, arrays: Any) -> Any:
    if not isinstance(variant, types.StringLiteral):
        return None
    loop, format, dtype, rule = variant.literal_value.split(".")
    result = types.UniTuple(types.float64, _RESULTS[loop]) if loop in _RESULTS else types.none

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[2])
        given = [context.make_array(kind)(context, builder, value) for kind, value in zip(arrays, values, strict=True)]
        buffers = [vectors.Buffer(builder, array.data, array.nitems) for array in given]
        sums = getattr(loops, loop)(builder, formats.FORMATS[format], formats.DTYPES[dtype], rule, args[1], *buffers)
        if sums is None:
            return context.get_dummy_value()
        return context.make_tuple(builder, result, [builder.extract_element(s.value, vectors.I32(0)) for s in sums])

    return result(variant, blocks, arrays), generate


_emit: Any = intrinsic(prefer_literal=True)(_type_loop)
