"""The NVFlare components: events in, calls out."""
