"""How anything is checked, timed and recorded."""
