"""Makes the copy of a job that a command runs, in its workspace. Start reading at `job.py`, then `changes.py`."""
