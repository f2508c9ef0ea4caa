# SDXL on a card of 12 GB. That is `stepsafe plan`'s estimate: it has not been run on a GPU.
kind: train
name: dog-sdxl
recipe: lora
parameters:
  model: stabilityai/stable-diffusion-xl-base-1.0
  data: ~/photos/dog  # folders such as 10_dog, with a .txt beside each photo
  repeats: folder_names
  buckets: true
  cache_latents: true
  resolution: 1024
  rank: 16
  total_steps: 2000
  batch_size: 1
  precision: bf16
  gradient_checkpointing: true
  caption_dropout: 0.05
  text_encoder_learning_rate: 5e-5
