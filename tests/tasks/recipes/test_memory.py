"""`plan`'s estimate of a GPU's memory, at full size and against what autograd really keeps."""

import diffusers as d
import pytest
import torch

from stepsafe.tasks.inputs.models import find_model
from stepsafe.tasks.recipes.families import Flux
from stepsafe.tasks.recipes.memory import Counts
from stepsafe.tasks.recipes.outline import outline
from stepsafe.tasks.recipes.tuning import adapter_configs, add_adapters
from stepsafe.tasks.specs.train import LoraParameters
from tests.support.command import ROOT, invoke
from tests.support.full_size import save_configs


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "card", "billions"), [("sdxl", 12, 2.57), ("flux", 24, 11.9)])
def test_the_examples_fit_their_cards(family, card, billions, photos, tmp_path):
    model, sizes = save_configs(family, tmp_path / "model")
    assert max(sizes.values()) / 1e9 == pytest.approx(billions, abs=0.01)

    def peaks(*settings):
        given = [f"--set=parameters.{each}" for each in (f"model={model}", f"data={photos}", *settings)]
        done = invoke("plan", ROOT / f"examples/train-lora-{family}-{card}gb.yaml", "--json", *given)
        return {row["with"]: row["peak_gb"] for row in done.json()["memory_estimates"]}

    shipped = peaks()["the job as it is"]
    careless = peaks("precision=fp32", "gradient_checkpointing=false", "cache_latents=false", "quantization=null")
    print(family, shipped, careless)
    assert f"{shipped:.1f}" in (ROOT / "docs/lora.md").read_text()
    assert min(careless.values()) <= shipped < card < careless["the job as it is"]
    assert list(careless)[1:3] == ["and precision: bf16", "and gradient_checkpointing: true"]


def test_the_count_of_activations_is_near_what_a_real_pass_keeps(base):
    settings = LoraParameters(data=".", model=base("flux"), resolution=64, rank=2)
    counted = Counts.of(outline(find_model(settings.model)), settings).activations
    family, kept = Flux(d.DiffusionPipeline.from_pretrained(settings.model)), {}
    add_adapters(model := family.pipeline.transformer, adapter_configs(settings, Flux)["transformer"])
    weights = {each.data_ptr() for each in model.parameters()}
    text = {"prompt_embeds": torch.ones(1, 512, model.config.joint_attention_dim)}
    text["pooled_prompt_embeds"] = torch.ones(1, model.config.pooled_projection_dim)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        family.predict(model, torch.ones(1, 4, 32, 32), text, [torch.Generator()])
    real = sum(storage.nbytes() for address, storage in kept.items() if address not in weights) / 4
    assert real < counted < 1.6 * real  # it adds one of the three blocks, for the backward pass
