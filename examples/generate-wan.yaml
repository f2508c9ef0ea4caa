# Wan 2.2 text-to-video at 720p. NOT RUN by this project, which has no GPU: only a tiny Wan 2.2 is tested.
# It needs the `video` extra.
kind: generate
name: wan
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
dtype: {default: bfloat16, vae: float32}
steps: 40
prompts:
  - A red fox trots through fresh snow at dawn, the camera tracking beside it.
  - Waves break over a stone pier in a storm, in slow motion.
arguments: {height: 720, width: 1280, num_frames: 81, guidance_scale: 4.0, guidance_scale_2: 3.0}
fps: 16
vae_tiling: true
resources:
  offload: model
  # workers: 2  # with `stepsafe deploy`: one video on each of two machines
