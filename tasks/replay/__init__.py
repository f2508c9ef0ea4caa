"""Resuming a diffusers pipeline by replaying what its denoiser returned."""
