"""What lies in a store: sealed JSON, manifests, their history, and which of them to keep."""
