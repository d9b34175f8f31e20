"""Makes text from a file or another site safe to show."""


def printable(text: object) -> str:
    """Returns the text with unprintable characters escaped, since a control character would drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
