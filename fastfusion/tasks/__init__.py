"""One task for each model family."""
