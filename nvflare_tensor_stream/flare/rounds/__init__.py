"""The server's loop over rounds, and resuming it."""
