# A class-conditional diffusion model of handwritten digits, in about a minute on a CPU.
# Kill it whenever you like and run it again. Then look at runs/digits/outputs/samples.png.
kind: train
name: digits
recipe: diffusion
seed: 0
parameters:
  data: digits.zip  # UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak; see make_digits.py
  class_conditional: true
  resolution: 8
  unet:
    in_channels: 1
    block_out_channels: [16, 32]
    down_block_types: [DownBlock2D, DownBlock2D]
    up_block_types: [UpBlock2D, UpBlock2D]
    layers_per_block: 1
    norm_num_groups: 4
  noise_scheduler: {prediction_type: v_prediction, beta_schedule: squaredcos_cap_v2}
  total_steps: 400
  batch_size: 64
  learning_rate: 2e-3
  ema_decay: 0.995
  sample_every: 100
  sample_count: 50
checkpoint: {every_steps: 50}
