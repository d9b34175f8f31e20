"""What the server tells a site of the rounds before a task's own, where the site may have missed some of them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Past:
    start_round: int  # the first round of the whole run
    resumed: bool  # earlier jobs ran some of the run's rounds
    trained: int  # how many rounds of earlier jobs used this site's result
