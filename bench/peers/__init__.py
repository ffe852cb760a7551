"""What we are timed against, written as someone tuning plain PyTorch would write it."""
