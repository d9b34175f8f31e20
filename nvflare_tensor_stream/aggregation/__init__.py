"""Aggregation and checkpoints for models that are larger than the server's memory."""
