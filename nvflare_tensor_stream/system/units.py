"""Formats and parses sizes, durations, counts and links' rates, as people read and write them."""

import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)\s*"
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_COUNTS = {"k": 1e3, "thousand": 1e3, "m": 1e6, "mn": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9}
_COUNTS |= {"t": 1e12, "tn": 1e12, "trillion": 1e12}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
# This share of a link's rate is left for data, after the headers of Ethernet, IP and TCP.
_PAYLOAD_SHARE = 0.95


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def rate(bits_per_second: float) -> str:
    power = sum(bits_per_second >= 1000**power for power in (1, 2, 3))
    return f"{bits_per_second / 1000**power:.4g} {('', 'k', 'M', 'G')[power]}bit/s"


def seconds_on_link(nbytes: float, bits_per_second: float) -> float:
    return 8 * nbytes / (_PAYLOAD_SHARE * bits_per_second)


def parse_rate(text: str) -> float:
    """Returns the bits per second in a text such as 200mbit or 25MB/s. As usual, a capital B stands for bytes."""
    found = re.fullmatch(rf"{_NUMBER}(?i:([kmgt]?)(i?))((?i:bits?|bytes?|b))(?i:/s|ps)?", text.strip())
    if found:
        bits = float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2].lower()]
        bits *= 8 if found[4] == "B" or found[4].lower().startswith("byte") else 1
        if 1 <= bits < 1e15:
            return bits
    raise ValueError(f"expected a rate with its unit, such as 200mbit, 1gbit or 25MB/s, not {text!r}")


def parse_duration(text: str) -> float:
    found = re.fullmatch(rf"{_NUMBER}([a-z]*)", text.strip().lower())
    if not found or found[2] not in _SECONDS or float(found[1]) > 1e9:
        raise ValueError(f"expected a time such as 90s, 10min or 1.5h, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]]


def parse_size(text: str) -> float | None:
    """Returns the bytes in a text such as 14GB or 512MiB, or None for any other text."""
    found = re.fullmatch(rf"{_NUMBER}([kmgt])(i?)b", text.strip().lower())
    return float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2]] if found else None


def parse_count(text: str) -> float | None:
    """Returns the number in a text such as 7B, 7bn, 350 million or 7e9, or None for any other text."""
    if re.fullmatch(r"\d+(\.\d+)?e\+?\d{1,2}", text := text.strip().lower()):
        return float(text)
    found = re.fullmatch(rf"{_NUMBER}([a-z]+)", text)
    return float(found[1]) * _COUNTS[found[2]] if found and found[2] in _COUNTS else None


def is_quantity(text: str) -> bool:
    """Tells whether a text is a number with a unit, even an unknown one, or with none."""
    return bool(re.fullmatch(r"[-+]?[\d.,_]*\d[\d.,_]*(e[-+]?\d+)?\s*[a-z]*", text.strip().lower()))
