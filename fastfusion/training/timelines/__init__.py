"""What training on whole recordings adds to training on clips: the windows to learn from, and the decoder."""
