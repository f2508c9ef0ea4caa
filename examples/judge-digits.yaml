# What nightly-flow.py draws after each night of train-digits.yaml. The flow fills in the model.
kind: generate
name: judged
steps: 20
prompts:
  - {id: three, class_labels: 3}
  - {id: seven, class_labels: 7}
  - {id: eight, class_labels: 8}
score: judge.py:score
