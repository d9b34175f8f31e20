"""Messages, records and the table of states. No I/O."""
