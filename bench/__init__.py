"""Benchmarks against the fastest things that a user could otherwise run: `fastfusion bench --help`."""
