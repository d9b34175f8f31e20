"""The server's loop over rounds, `QuorumFedAvg`, and resuming a run. Start with `loop.py`."""
