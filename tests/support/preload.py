"""What the fork server imports once. It must run no tensor code: thread pools do not survive a fork."""

from stepsafe.tasks.process.child import starting_up

with starting_up():
    import pytest  # noqa: F401  (every test module imports it)
    import s3fs  # noqa: F401
    import torch._dynamo  # noqa: F401  (the first optimizer imports it)
    from diffusers import DDPMPipeline, FluxPipeline, StableDiffusionPipeline, StableDiffusionXLPipeline  # noqa: F401

    import stepsafe.tasks.recipes.diffusion
    import stepsafe.tasks.recipes.lora  # noqa: F401
    import tests.support.command
    import tests.support.tiny  # noqa: F401
