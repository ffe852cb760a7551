"""A scikit-learn classifier on clips in memory."""

from fastfusion.estimator.classifier import ActionClassifier

__all__ = ["ActionClassifier"]
