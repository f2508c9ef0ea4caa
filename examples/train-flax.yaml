# A JAX loop as a recipe. It needs the jax extra.
kind: train
name: circle
recipe: train-flax.py:train
parameters:
  total_steps: 1000
checkpoint: {every_steps: 100}
