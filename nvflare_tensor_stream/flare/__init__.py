"""Everything that NVFlare calls: components, the aggregator, the persistor and recipes."""
