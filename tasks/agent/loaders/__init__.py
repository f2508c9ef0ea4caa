"""A DataLoader's position: where its sampler, its stream and its loader workers stand, and how to get back there."""
