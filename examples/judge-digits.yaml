# What nightly-flow.py draws after each night of train-digits.yaml. The flow fills in the model.
kind: generate
name: judged
steps: 20
prompts:
  - {id: zero, class_labels: 0}
  - {id: four, class_labels: 4}
  - {id: six, class_labels: 6}
score: judge.py:score
