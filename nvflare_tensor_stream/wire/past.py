"""What the server tells a site of the rounds before a task's own, where the site may have missed some of them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Past:
    start_round: int  # of the whole run
    resumed: bool  # earlier jobs ran some of its rounds
    trained: int  # how many rounds of those jobs used this site's result
