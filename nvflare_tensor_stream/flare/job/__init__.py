"""Facts about the running job: its events, failures, folders, workflow and persistor. Start with `events.py`."""
