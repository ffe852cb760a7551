"""Datasets that keep all their clips in one array or text file, as time-series libraries do."""
