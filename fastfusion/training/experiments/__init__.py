"""Several runs together: series over seeds, folds and streams, and ablations."""
