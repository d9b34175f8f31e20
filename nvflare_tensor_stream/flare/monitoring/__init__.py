"""What a running job records and shows: its journal, log lines and analytics events. Start with `monitor.py`."""
