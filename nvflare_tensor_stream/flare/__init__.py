"""Holds everything that NVFlare calls: the components, the aggregator, the persistor and the recipes.

Start with `streaming/sender.py` and `streaming/receiver.py`, which take tensors out of messages and put them back.
"""
