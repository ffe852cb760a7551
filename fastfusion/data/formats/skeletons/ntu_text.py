"""NTU RGB+D's `.skeleton` text, which the extension parses."""

from fastfusion.data import _native
from fastfusion.data.core.limits import MAX_FRAMES
from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints


def _read_skeleton(source: Source, _hints: Hints) -> Recording:
    """The one or two actors of a file."""
    return Recording(str(source), _native.parse_ntu(source.read_bytes(), MAX_FRAMES), "xyz")


FORMAT = FileFormat((".skeleton",), _read_skeleton)
