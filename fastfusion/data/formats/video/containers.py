"""Two facts about a video's container that OpenCV does not pass on."""

import struct
from typing import IO

_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT_AND_CLUSTER = (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75")


def matroska_is_whole(file: IO[bytes], size: int) -> bool | None:
    """Whether the blocks of an MKV or WebM file follow one another up to its stated end. None for other files."""
    file.seek(0)
    if file.read(4) != _EBML_MAGIC:
        return None
    position = 0
    while position < size:
        file.seek(position)
        header = file.read(12).ljust(12, b"\0")
        # An element's name and its size each take one byte more than they have leading zero bits.
        name = header[: 9 - header[0].bit_length()]
        if len(name) > 4 or (width := 9 - header[len(name)].bit_length()) > 8:
            return False
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(header[len(name) : len(name) + width]) & unknown
        position += len(name) + width
        if length != unknown and position + length > size:
            return False
        position += 0 if name in _SEGMENT_AND_CLUSTER else length
    return True


def movie_seconds(file: IO[bytes]) -> float:
    """How long an MP4 or MOV file plays, after any trimming. 0 if it does not say, and for other files."""
    file.seek(position := 0)
    while len(header := file.read(48)) == 48:
        length, name, long_length = struct.unpack_from(">I4sQ", header)
        if name == b"moov" and header[12:16] == b"mvhd":
            scale, ticks = struct.unpack_from(">20xIQ" if header[16] else ">12xII", header, 16)
            return ticks / scale if scale else 0.0
        length = long_length if length == 1 else length
        if not (name.isalpha() and 8 <= length < 1 << 48):
            break
        file.seek(position := position + length)
    return 0.0
