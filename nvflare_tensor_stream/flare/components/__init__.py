"""The sender, receiver and cleaner, and what they share at a site."""
