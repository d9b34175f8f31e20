"""Numbered calls over a link that loses and reorders messages: retry, window and progress."""
