"""What the server and the sites say to each other: messages, records and the table of states. There is no I/O here.

Start with `calls.py`, which has a transfer's calls and replies. `records.py` has the stream of tensors in them.
"""
