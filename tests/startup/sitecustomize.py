"""Spares each process that a test starts the garbage collections at its exit, which are slow once torch is imported."""

import atexit
import gc

atexit.register(gc.freeze)
