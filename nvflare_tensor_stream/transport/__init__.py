"""Messages from a client to the server and back: retry, window and progress."""
