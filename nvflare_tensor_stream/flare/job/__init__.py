"""Facts about the running job: its events, folders, workflow and persistor."""
