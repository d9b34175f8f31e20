"""Finds Python's tracebacks in the text of a log."""

TRACEBACK = "Traceback (most recent call last):"


def exception_line(traceback: str) -> str:
    """Returns a traceback's line such as `ValueError: ...`, which is the first unindented one after the last frame."""
    lines = traceback[traceback.rfind('  File "') + 1 :].splitlines()
    return next((line for line in lines[1:] if line and not line[0].isspace()), traceback.strip().rpartition("\n")[2])


class TracebackReader:
    """Finds the tracebacks in output that comes a line at a time."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def read(self, line: str) -> str | None:
        """Takes the next line, and returns the whole traceback if the line ends one."""
        if line.startswith(TRACEBACK):
            self._lines = [line]
        elif self._lines:
            self._lines.append(line)
            if not line.startswith(" "):
                lines, self._lines = self._lines, []
                return "\n".join(lines)
        return None
