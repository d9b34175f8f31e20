"""Numbered calls over a link that loses and reorders messages, with retries, a window and progress figures.

Start with `caller.py`, the client's end. `host.py` is the server's end.
"""
