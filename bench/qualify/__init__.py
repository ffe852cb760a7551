"""`python -m bench qualify`: everything that only a GPU can show, in as few minutes as possible."""
