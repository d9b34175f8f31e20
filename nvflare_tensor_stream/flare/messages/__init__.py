"""How tensors and calls travel in NVFlare's messages. Start with `envelope.py`, and then read `payload.py`."""
