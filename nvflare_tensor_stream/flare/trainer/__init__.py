"""Holds what happens around a site's trainer, both in the job process and in the trainer's own.

Start with `fit.py`, which every task and result of a Client API script passes through. `session.py` is behind `client`.
"""
