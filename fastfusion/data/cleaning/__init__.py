"""From a recording to a stored clip."""
