"""What the fork server imports once. It must run no tensor code: thread pools do not survive a fork."""

import torch._dynamo  # noqa: F401  (the first optimizer imports it)
from diffusers import DDPMPipeline, StableDiffusionPipeline, UNet2DModel  # noqa: F401

import stepsafe.tasks.recipes.diffusion
import stepsafe.tasks.recipes.lora  # noqa: F401
