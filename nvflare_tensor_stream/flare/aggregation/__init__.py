"""The server's components that average results and save models: `DiskAggregator` and `SafetensorsPersistor`.

Start with `aggregator.py`.
"""
