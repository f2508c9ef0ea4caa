"""Resumable work, and the supervisor that runs it in a child process."""
