"""From one path to a catalogue of clips."""
