"""Baselines for accuracy, trained and scored on the clips that a recipe would be."""
