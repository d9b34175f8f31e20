"""The weighted mean of a round's results, and the server's optimisers, without NVFlare. Start with `mean.py`."""
