"""Decisions from plain facts: how each tensor travels, when a round is over, and whether a site has gone.

There is no I/O here. Start with `plan.py`, which decides how each tensor travels.
"""
