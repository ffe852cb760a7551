"""One module for each format. Dataset readers list clips; file readers return a `Recording`."""
