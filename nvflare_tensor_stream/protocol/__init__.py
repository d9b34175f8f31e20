"""What the two ends say to each other, and how a tensor is chosen to travel. No NVFlare and no I/O."""
