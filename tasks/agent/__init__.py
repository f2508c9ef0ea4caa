"""Looks into a user's live objects, and protects a program from inside its own process.

It needs only torch and NumPy, and Python 3.10. Its imports are relative, because a program's environment may have no
stepsafe: there it is loaded under another name.
"""
