"""Defines and checks the options that every streaming component takes. It is light enough for the command line."""

from __future__ import annotations

import difflib
import fnmatch
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from .codecs import COMPACT, LEAST_BITS, LOSSLESS, MOST_BITS, TABLE
from .errors import ConfigError
from .system.paths import expanded

T = TypeVar("T")
CODECS = tuple(TABLE)
LOSSY_CODECS = tuple(name for name, row in TABLE.items() if row.lossy)

MIN_CHUNK_BYTES = 16 << 10
# The largest chunk holds seven raw 16-bit pieces. NVFlare's http driver drops the connection on a message of 4 MiB.
MAX_CHUNK_BYTES = 3600 << 10
# A lean chunk holds three such pieces, and saves the server's memory. The server handles a message on any of NVFlare's
# many threads, and malloc keeps a message's worth of memory for each thread.
LEAN_CHUNK_BYTES = 1552 << 10
MAX_WINDOW = 64
# The server and every client must set these options alike.
SHARED_OPTIONS = ("codec", "bits", "tasks", "train_tasks")
# Only the server takes these options. Each needs our loop of rounds, so NVFlare's FedAvg is given that loop.
LOOP_OPTIONS = ("resume", "keep_every")
# These are the dtypes that a model is trained in.
DTYPES = ("float32", "bfloat16", "float16", "float64")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)(?<!\.pt)(?<!\.pth)(?<!\.ckpt)(?<!\.bin)", re.I | re.A)


@dataclass(frozen=True)
class Options:
    """Holds one site's streaming options, and checks them.

    Streaming options (None stands for the default):
        codec: How tensors are packed. "lossless" (the default), "zstd" and "raw" are exact. "mxfp4" sends about 4 bits
            a value, and "compact" about 1. The others are "mxint8", "mxfp6", "mxfp6_e3m2", "mxfp8" and "mxfp8_e5m2".
        bits: The fewest bits a value that "compact" spends, from 0.25 to 4. By default it takes what it needs.
        exact: Shell-style patterns of tensors that a lossy codec must send exactly, such as ["*.bias"].
        resume: A folder on the server that keeps each finished round. A job that is run again goes on from it.
        keep_every: Also keeps the model of every Nth round, beside the last one and in the same form.
        cache: True lets sites keep the first model for later jobs. False also forbids using their Hub cache.
        cache_bytes: The most that one download may add to a site's cache. The default is 64 GiB.
        tasks: Names or patterns of the tasks to stream. By default every task is streamed.
        train_tasks: The tasks to which a lossy codec applies. The default is ["train"].
        timeout: Seconds to wait for a transfer that makes no progress, or for a silent site. The default is 300.
        folder: Where working files go. The default is the site's workspace.
        max_disk_bytes: The most that a site's working files may take. By default there is no limit.
        threads: How many threads encode, decode and aggregate. The default is one for each CPU, up to 16.
        eager: False keeps NVFlare's sleeps between rounds, which are removed by default.
        chunk_bytes: The largest message, from 16 KiB to the default of 3,600 KiB.
        window: The most messages that a site keeps in flight, from 1 to the default of 64.
        max_bytes: The largest task or result that a site accepts. The default is 4 TiB.
        max_tensors: The most tensors that a site accepts in a task or result. The default is 1,000,000.
    """

    codec: str = LOSSLESS
    tasks: Sequence[str] | None = None
    train_tasks: Sequence[str] = ("train",)
    exact: Sequence[str] = ()
    timeout: float = 300.0
    folder: str | None = None
    chunk_bytes: int = MAX_CHUNK_BYTES
    window: int = MAX_WINDOW
    max_bytes: int = 4 << 40
    max_tensors: int = 1_000_000
    eager: bool = True
    max_disk_bytes: int | None = None
    bits: float | None = None
    resume: str | None = None
    cache: bool | str | None = None
    cache_bytes: int = 64 << 30
    threads: int | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.codec, str) or self.codec.lower() not in CODECS:
            raise ConfigError(f"unknown codec {self.codec!r}; the codecs are {', '.join(CODECS)}")
        object.__setattr__(self, "codec", self.codec.lower())
        for name in ("tasks", "train_tasks", "exact"):
            if name != "tasks" or self.tasks is not None:
                object.__setattr__(self, name, patterns(name, getattr(self, name)))
        if self.tasks == ():
            raise ConfigError("tasks is empty, so nothing would be streamed; leave it out to stream every task")
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise ConfigError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        if self.folder is not None and not (isinstance(self.folder, str) and self.folder):
            raise ConfigError(f"folder must be a path, not {self.folder!r}")
        expanded(self.folder or "")
        _check_lasting("resume", self.resume)
        if not isinstance(self.cache, bool):
            _check_lasting("cache", self.cache, ", or true or false")
        _check_whole("cache_bytes", self.cache_bytes, 0, 1 << 60)
        _check_whole("chunk_bytes", self.chunk_bytes, MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
        _check_whole("window", self.window, 1, MAX_WINDOW)
        _check_whole("max_bytes", self.max_bytes, 1, 1 << 60)
        _check_whole("max_tensors", self.max_tensors, 1, 1 << 30)
        if self.max_disk_bytes is not None:
            _check_whole("max_disk_bytes", self.max_disk_bytes, 1, 1 << 60)
        if self.threads is not None:
            _check_whole("threads", self.threads, 1, 256)
        if self.keep_every is not None:
            _check_whole("keep_every", self.keep_every, 1, 1 << 60)
        if self.bits is not None and not (type(self.bits) in (int, float) and LEAST_BITS <= self.bits <= MOST_BITS):
            raise ConfigError(f"bits must be a number from {LEAST_BITS} to {MOST_BITS}, not {self.bits!r}")
        if not isinstance(self.eager, bool):
            raise ConfigError(f"eager must be true or false, not {self.eager!r}")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """Checks a component's arguments, and returns them as options. `None` stands for the default."""
        for name in given:
            if name not in OPTION_NAMES:
                hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, OPTION_NAMES, 1))
                raise ConfigError(f"unknown option {name!r}.{hint} The options are {', '.join(OPTION_NAMES)}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    @classmethod
    def merge(cls, components: Iterable[Mapping[str, Any]]) -> Options:
        """Returns the options of a site's components as one set. An option set on one holds for all of them."""
        merged: dict[str, Any] = {}
        for given in components:
            options = cls.parse(given)
            for name in (name for name, value in given.items() if value is not None):
                value = getattr(options, name)
                if merged.setdefault(name, value) != value:
                    raise ConfigError(
                        f"one component sets {name} to {merged[name]!r} and another to {value!r}; set it once"
                    )
        options = cls(**merged)
        if options.bits is not None and not TABLE[options.codec].takes_target:
            raise ConfigError(f"bits applies only to the codec {COMPACT}, and the codec is {options.codec}")
        return options

    @property
    def for_the_loop(self) -> list[str]:
        """The names in `LOOP_OPTIONS` that are set."""
        return [name for name in LOOP_OPTIONS if getattr(self, name)]

    def streams(self, task_name: str) -> bool:
        return self.tasks is None or matches(task_name, self.tasks)


OPTION_NAMES = tuple(field.name for field in fields(Options))


def lists_options(documented: T) -> T:
    """Ends a docstring with the options, so that `help()` shows them wherever they are taken."""
    options = inspect.cleandoc(Options.__doc__ or "").partition("\n\n")[2]
    documented.__doc__ = f"{inspect.cleandoc(documented.__doc__ or '')}\n\n{options}"
    return documented


def matches(name: str, patterns: Iterable[str]) -> bool:
    return matcher(patterns)(name)


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Returns a test of whether a name is one of `patterns`, or matches one as it would in a shell."""
    literal = set(patterns)
    expression = re.compile("|".join(map(fnmatch.translate, sorted(literal))) or "(?!)")
    return lambda name: name in literal or bool(expression.match(name))


def patterns(name: str, value: Any) -> tuple[str, ...]:
    """Checks the value of the option `name`, which is a pattern or a list of them, and returns a sorted tuple."""
    if isinstance(value, str):
        return (value,)
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ConfigError(f"{name} must be a list of names or shell-style patterns, not {value!r}")
    return tuple(sorted(set(value)))


def lasting_path(path: Any) -> Any:
    """Makes a relative path absolute, from the current folder. A path that starts with ~ is left for the site."""
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    return os.path.abspath(path) if isinstance(path, str) and path and not path.startswith("~") else path


def _check_lasting(name: str, value: Any, otherwise: str = "") -> None:
    """Raises `ConfigError` for a relative path, since a job's working folder changes from one job to the next."""
    if value is not None and not (isinstance(value, str) and os.path.isabs(os.path.expanduser(value))):
        raise ConfigError(f"{name} must be the absolute path of a folder{otherwise}, not {value!r}")


def _check_whole(name: str, value: Any, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ConfigError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def is_hub_name(checkpoint: str) -> bool:
    """Tells whether a checkpoint that is no file or folder could be a model on the Hugging Face Hub."""
    return bool(_HUB_NAME.fullmatch(checkpoint))
