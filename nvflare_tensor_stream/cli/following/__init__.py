"""Shows a running job, and judges it."""
