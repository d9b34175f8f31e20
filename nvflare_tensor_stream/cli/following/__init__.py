"""Shows a running job, and judges whether it failed and why. Start reading at `watch.py`."""
