"""The server's end of the transfers."""
