"""The types of arguments that several commands take."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import TypeVar

from ...system import units
from ...system.paths import expanded

T = TypeVar("T")


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _keeping_the_message(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser to raise ArgumentTypeError for a ValueError, whose message argparse would not show."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


local_path = _keeping_the_message(lambda text: os.path.abspath(expanded(text)))
rate = _keeping_the_message(units.parse_rate)
duration = _keeping_the_message(units.parse_duration)
