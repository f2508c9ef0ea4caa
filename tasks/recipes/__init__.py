"""The built-in training recipes."""
