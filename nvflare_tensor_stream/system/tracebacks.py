"""Python's tracebacks, as text in a log."""

TRACEBACK = "Traceback (most recent call last):"


def exception_line(traceback: str) -> str:
    """`ValueError: ...`: the first line after the last frame."""
    lines = traceback[traceback.rfind('  File "') + 1 :].splitlines()
    return next((line for line in lines[1:] if line and not line[0].isspace()), traceback.strip().rpartition("\n")[2])
