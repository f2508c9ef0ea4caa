"""The `parameters` section of a job file, for each built-in recipe."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.specs.base import Spec
from stepsafe.tasks.specs.values import Location, resolve_location

Model = Annotated[str, AfterValidator(resolve_location)]


class RecipeParameters(Spec):
    data: Location = Field(description="A folder of images, or a .zip of one: a path or any fsspec URL.")
    revision: str | None = Field(None, description="The branch, tag or commit of a model on the Hub.")
    resolution: int | None = Field(
        None, gt=0, description="Images are scaled and cropped to a square of this side. Default: the model's own."
    )
    random_crop: bool = Field(False, description="Crop at a random place rather than in the centre.")
    random_flip: bool = Field(False, description="Mirror half of the images.")
    total_steps: int = Field(1000, gt=0, description="Optimizer steps. Raising it extends the job in place.")
    batch_size: int = Field(16, gt=0, description="Images in a batch, over all processes.")
    accumulate: int = Field(1, gt=0, description="Batches in an optimizer step.")
    learning_rate: float = Field(1e-4, gt=0, description="AdamW's rate after the warm-up.")
    lr_schedule: Literal["constant", "cosine", "linear"] = Field(
        "constant", description="cosine and linear fall to zero at total_steps."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate rises to learning_rate.")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float | None = Field(1.0, gt=0, description="Clip gradients to this norm; null for no clipping.")
    ema_decay: float | None = Field(
        0.999, gt=0, lt=1, description="The decay of the weights' moving average; null to keep none."
    )
    precision: Literal["fp32", "bf16", "fp16"] = Field(
        "fp32", description="The precision of the forward pass. Trained weights stay in fp32."
    )
    gradient_checkpointing: bool = Field(False, description="Recompute activations to save memory.")
    workers: int = Field(0, ge=0, description="Processes that load images.")
    sample_every: int | None = Field(None, gt=0, description="Draw a grid of samples after every so many steps.")
    sample_steps: int = Field(20, gt=0, le=1000, description="Denoising steps for a sample.")


class DiffusionParameters(RecipeParameters):
    """Train or fine-tune an unconditional or class-conditional UNet on pixels."""

    model: Model | None = Field(
        None, description="A pipeline to fine-tune: hub id, folder or URL. Default: a new UNet."
    )
    unet: dict[str, Any] = Field(default_factory=dict, description="Arguments of diffusers' UNet2DModel.")
    noise_scheduler: dict[str, Any] = Field(default_factory=dict, description="Arguments of diffusers' DDPMScheduler.")
    class_conditional: bool = Field(False, description="Learn one class for each subfolder of the data.")
    sample_count: int = Field(16, gt=0, le=1024, description="Images in a grid.")

    @model_validator(mode="after")
    def _one_source_of_weights(self) -> Self:
        if self.model is not None and self.unet:
            raise ValueError("`unet` describes a new UNet and `model` names a trained one. Give only one of them")
        return self


class LoraParameters(RecipeParameters):
    """Fine-tune Stable Diffusion, SDXL or Flux with low-rank adapters."""

    model: Model = Field(description="The base pipeline: hub id, folder or URL.")
    prompt: str | None = Field(None, description="The caption of every image that has none of its own.")
    rank: int = Field(16, gt=0, description="The adapters' rank.")
    alpha: float | None = Field(None, gt=0, description="The adapters are scaled by alpha / rank. Default: the rank.")
    target_modules: list[str] = Field(
        ["to_q", "to_k", "to_v", "to_out.0"], min_length=1, description="Layers whose names end so get an adapter."
    )
    batch_size: int = Field(1, gt=0, description="Images in a batch, over all processes.")
    sample_prompts: list[str] = Field(
        default_factory=list, max_length=64, description="A grid's prompts. Default: the first four captions."
    )


def no_data_at(url: str) -> BadInput:
    return BadInput(f"There is no folder of images at {url}. A relative path starts from the job file.")
