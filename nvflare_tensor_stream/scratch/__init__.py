"""Working files, reusable memory and the cache."""
