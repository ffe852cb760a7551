"""Benchmarks against the fastest things that a user could otherwise run: `python -m bench --help`."""
