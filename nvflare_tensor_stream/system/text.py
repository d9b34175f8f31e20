"""Text from a file or another site, made safe to show."""


def printable(text: object) -> str:
    """A control character would drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
