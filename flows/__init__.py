"""Prefect flows: which tasks run, in what order, and what the UI shows."""
