"""From a catalogue, a file or an array to cleaned clips."""
