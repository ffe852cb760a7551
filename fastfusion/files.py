"""Files, and what is said about them: one wording for a failure, one atomic write, and text that stays text."""

import json
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from fastfusion.errors import InputError

PARTIAL_SUFFIX = ".partial"
# zipfile raises RuntimeError for encryption, and its subclass NotImplementedError for unknown compression.
_FILE_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)


@contextmanager
def blaming(name: object, *errors: type[Exception], what: str = "") -> Iterator[None]:
    """Turns failures to read or write, and `errors`, into an InputError that names the file."""
    caught = _FILE_ERRORS + errors
    try:
        yield
    except InputError:
        raise
    except caught as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{name}: {what} ({cause})" if what else f"{name}: {cause}") from error


def writing(path: Path) -> AbstractContextManager[None]:
    return blaming(path, what="cannot be written")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Afterwards `path` holds either what it held before or all of `content`."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    with blaming(path, ValueError, what="damaged or unreadable"):
        return json.loads(path.read_text(encoding="utf-8-sig"))


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled as escapes, so that it cannot act on a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
