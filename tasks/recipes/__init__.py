"""The built-in training recipes, and the image folders that they learn from."""
