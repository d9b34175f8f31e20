"""`DiskAggregator` and `SafetensorsPersistor`."""
