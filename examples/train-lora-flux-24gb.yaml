# Flux on a card of 24 GB. That is `stepsafe plan`'s estimate: it has not been run on a GPU. It needs bitsandbytes.
kind: train
name: dog-flux
recipe: lora
parameters:
  model: black-forest-labs/FLUX.1-dev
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
  quantization:
    backend: bitsandbytes_4bit
    arguments: {load_in_4bit: true, bnb_4bit_quant_type: nf4, bnb_4bit_compute_dtype: bfloat16}
