"""Benchmarks of what surrounds the model: reading, sampling, the training loop and evaluation."""
