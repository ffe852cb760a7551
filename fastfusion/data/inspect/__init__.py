"""What `fastfusion inspect` shows."""
