"""What to train: the recipe's settings, and the shipped recipes as TOML files."""
