"""Segments with sharp boundaries, from a run that learned from whole recordings."""
