"""The server's end of the transfers. Start with `server.py`, which hands each call to its task's `Session`."""
