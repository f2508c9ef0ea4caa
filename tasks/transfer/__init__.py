"""Moving weights in and out: models, export, import and mirrors."""
