"""One adapter for each way to train. Each finds the boundaries between steps, and skips to one after a restart."""
