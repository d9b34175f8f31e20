"""How tensors and calls travel in NVFlare's messages."""
