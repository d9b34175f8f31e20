"""Hands a task to a trainer in a process of its own, and takes its result back, through files that both can map.

Start with `job_side.py`, which runs in the site's job process. `trainer_side.py` is the other end.
"""
