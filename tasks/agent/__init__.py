"""Looks into a user's live objects. It needs only torch and NumPy, so that it can run inside any program."""
