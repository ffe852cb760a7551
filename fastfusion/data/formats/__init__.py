"""From one file to a recording."""
