"""What a running job records and shows."""
