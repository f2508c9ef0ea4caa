"""Putting a job through faults, and finding out why its result changed."""
