"""Starts and ends NVFlare's processes. Start reading at `children.py`."""
