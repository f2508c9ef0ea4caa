"""Moving checkpoints in and out: export, import and mirrors."""
