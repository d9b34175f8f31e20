"""Starts and ends NVFlare's processes."""
