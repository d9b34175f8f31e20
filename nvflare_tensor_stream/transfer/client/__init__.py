"""A site's end of the transfers."""
