# Eight 32x32 images from a small real model. Kill it at any point and run it again: the pixels are the same.
kind: generate
name: cifar
model: google/ddpm-cifar10-32
scheduler: DPMSolverMultistepScheduler
steps: 25
seed: 0
count: 8
batch_size: 4
