# A LoRA for SDXL from a folder of your own photos, trained each night until it is done.
# This needs a GPU and has not been run at this size: the tests run the same recipe on a tiny SDXL.
kind: train
name: my-dog
recipe: lora
seed: 0
parameters:
  model: stabilityai/stable-diffusion-xl-base-1.0
  data: ~/photos/dog
  prompt: a photo of sks dog  # for images with no caption of their own
  rank: 16
  total_steps: 1000
  batch_size: 1
  accumulate: 4
  learning_rate: 1e-4
  precision: bf16
  gradient_checkpointing: true
  random_flip: true
  workers: 2
  sample_every: 250
  sample_prompts: [a photo of sks dog in the snow, an oil painting of sks dog]
checkpoint: {every_seconds: 5 min, keep_last: 3}
budget: {stop_at: "07:00"}
