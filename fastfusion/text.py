"""Text for the terminal."""


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled as escapes, so that it cannot act on a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
