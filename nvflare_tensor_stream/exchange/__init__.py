"""Whole transfers between a client and the server, over any link. No NVFlare."""
