"""Speed, always as a ratio to a peer measured in the same run. `make benchmark` runs it all."""
