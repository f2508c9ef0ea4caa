"""From a state to data files and back. This is the only part of storage that a save needs torch for."""
