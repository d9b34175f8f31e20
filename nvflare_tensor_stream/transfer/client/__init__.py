"""A site's end of the transfers. Start with `client.py`, which runs each task's download and upload."""
