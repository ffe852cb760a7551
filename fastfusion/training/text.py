"""Keeps users' text from acting on a terminal."""


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
