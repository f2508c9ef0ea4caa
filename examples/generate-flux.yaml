# FLUX.1-dev at full size. NOT RUN by this project, which has no GPU: only a tiny Flux is tested.
# The model is gated. Accept its licence on the Hub and set HF_TOKEN.
kind: generate
name: flux
model: black-forest-labs/FLUX.1-dev
dtype: bfloat16
steps: 50
prompts: generate-prompts.csv
arguments: {height: 1024, width: 1024, guidance_scale: 3.5}
resources:
  devices: all    # one process on each GPU of the machine
  offload: model  # leave this out if 33 GB of weights fit
# lora: {source: ./my-style.safetensors, scale: 0.8}
# quantization:
#   backend: bitsandbytes_4bit
#   arguments: {load_in_4bit: true, bnb_4bit_quant_type: nf4, bnb_4bit_compute_dtype: bfloat16}
#   components: [transformer, text_encoder_2]
