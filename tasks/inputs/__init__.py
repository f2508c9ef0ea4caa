"""Reading what users give us: text, code, files and models."""
