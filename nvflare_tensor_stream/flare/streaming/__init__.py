"""The sender, the receiver and the cleaner, and what they share at a site. Start with `base.py`.

Here a "site" is any one end, the server too, as in NVFlare. `ahead.py` is the place to start on sending ahead.
"""
