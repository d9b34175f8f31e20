"""What a job sent, how long that took and what it trained: as a table, a page or JSON."""
