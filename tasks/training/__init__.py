"""Training loops that resume bit for bit."""
