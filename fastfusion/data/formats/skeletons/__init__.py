"""Formats that hold only skeletons: those of benchmarks, pose estimators and motion capture."""
