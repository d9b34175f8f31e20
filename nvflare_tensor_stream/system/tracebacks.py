"""Python's tracebacks, as text in a log."""

TRACEBACK = "Traceback (most recent call last):"


def exception_line(traceback: str) -> str:
    """`ValueError: ...`: the first line after the last frame."""
    lines = traceback[traceback.rfind('  File "') + 1 :].splitlines()
    return next((line for line in lines[1:] if line and not line[0].isspace()), traceback.strip().rpartition("\n")[2])


class TracebackReader:
    """Finds the tracebacks in output that comes a line at a time."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def read(self, line: str) -> str | None:
        """The whole traceback, if this line ends one."""
        if line.startswith(TRACEBACK):
            self._lines = [line]
        elif self._lines:
            self._lines.append(line)
            if not line.startswith(" "):
                lines, self._lines = self._lines, []
                return "\n".join(lines)
        return None
