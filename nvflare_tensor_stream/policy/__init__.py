"""The plan: how each tensor travels, from plain facts. No I/O."""
