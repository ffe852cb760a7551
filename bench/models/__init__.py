"""Benchmarks of whole models: training steps and inference."""
