"""Decisions from plain facts: how each tensor travels, when a round is over, and whether a site has gone. No I/O."""
