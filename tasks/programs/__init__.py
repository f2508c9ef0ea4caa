"""Jobs of the kind `command`, and the callbacks: the side that owns the store while `agent/` runs in the program."""
