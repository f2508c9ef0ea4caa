# Your own function as a recipe: stepsafe run examples/own-loop.yaml
kind: train
name: spiral
recipe: own-loop.py:train
parameters:
  total_steps: 2000
  learning_rate: 3e-3
