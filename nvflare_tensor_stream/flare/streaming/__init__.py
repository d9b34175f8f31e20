"""The sender, the receiver and the cleaner, and what they share at a site. Start with `base.py`."""
