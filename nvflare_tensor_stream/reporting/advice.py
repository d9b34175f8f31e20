"""What a job's figures suggest changing."""

from __future__ import annotations

from collections.abc import Mapping

from .accounts import CATCH_UP, CODED, FIRST_MODEL, FRAMING

_MOST = 3
# A share of the bytes or of the time below this is not worth acting on.
_NOTABLE = 0.25
_MOSTLY = 0.6


def advise(
    sent: Mapping[str, int], spent: Mapping[str, float] | None, codec: str, cache: bool, retries: int
) -> list[str]:
    """The largest share first. Each states the figure that it follows from."""
    of_bytes, of_time = _shares(sent), _shares(spent or {})
    link = of_time.get("download", 0) + of_time.get("upload", 0)
    first = "add the model's folder with `cache add`, or run again" if cache else "set `cache`"
    about_bytes = {
        FIRST_MODEL: f"were first downloads; {first}",
        "exact_codec": "travelled exactly, as the codec says; `mxfp4` sends about an eighth as much",
        "exact_jump": "were steps too large to quantise, as after a new model, a rollback or a diverged update",
        "exact_no_base": "had no earlier copy to build on; send the sites one model, under names that stay the same",
        "exact_ineligible": "were not eligible for the codec; check `train_tasks` and `exact`",
        CATCH_UP: "caught up sites that had sat out; sample more of them in each round",
    }
    if retries:
        about_bytes[FRAMING] = f"were framing and {retries} repeated messages; check the link"
    if link >= _MOSTLY and codec != "compact":
        about_bytes[CODED] = f"were coded, and transfers took {link:.0%} of a round; `compact` sends less"
    found = [(of_bytes.get(reason, 0), f"of the bytes {text}") for reason, text in about_bytes.items()]
    server = of_time.get("aggregation", 0) + of_time.get("saving", 0)
    found += [
        (
            of_time.get("waiting", 0),
            "of a round was waiting; look for a site that is late or gone, and keep `eager` on",
        ),
        (server, "of a round was aggregating and saving; use DiskAggregator and SafetensorsPersistor on a fast disk"),
    ]
    if (training := of_time.get("training", 0)) >= _MOSTLY:
        found.append((training, "of a round was the slowest site's training, which no codec shortens"))
    return [f"{share:.0%} {text}" for share, text in sorted(found, reverse=True)[:_MOST] if share >= _NOTABLE]


def _shares(amounts: Mapping[str, float]) -> dict[str, float]:
    total = sum(amounts.values())
    return {name: amount / total for name, amount in amounts.items()} if total else {}
