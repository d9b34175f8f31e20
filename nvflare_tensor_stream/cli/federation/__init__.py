"""Sees a job through on a real federation, or follows or stops one. Start reading at `supervisor.py`."""
