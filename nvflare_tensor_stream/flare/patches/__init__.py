"""Holds all use of NVFlare's private API, in a file for each feature. Start with `feature.py`, which checks it."""
