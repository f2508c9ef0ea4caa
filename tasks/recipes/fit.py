"""The loop that both recipes share: an optimizer, a schedule, clipping, mixed precision, an EMA and sample grids."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from stepsafe.storage.job import Job
from stepsafe.tasks.recipes.optimizers import optimizer_for
from stepsafe.tasks.recipes.samples import ImageFolder, by_shape
from stepsafe.tasks.specs.train import RecipeParameters
from stepsafe.tasks.training.run import Run
from stepsafe.tasks.transfer.weights import DTYPES

_FINAL_GRID = "outputs/samples.png"
Loss = Callable[[torch.nn.Module, dict[str, Any]], torch.Tensor]


class MovingAverage:
    """An exponential moving average of a model's trainable parameters, by name."""

    def __init__(self, model: torch.nn.Module, decay: float) -> None:
        self.decay = decay
        self.updates = 0
        self._model = model
        self._live = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._average = {name: parameter.detach().clone() for name, parameter in self._live.items()}

    @torch.no_grad()
    def update(self) -> None:
        # The decay starts at zero, so that a short run is not dominated by the weights that it began with.
        decay = min(self.decay, self.updates / (self.updates + 9))
        torch._foreach_lerp_(list(self._average.values()), list(self._live.values()), 1 - decay)
        self.updates += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        _reshard(self._model)
        for name, live in self._live.items():
            spare = live.clone()
            live.copy_(self._average[name])
            self._average[name].copy_(spare)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "weights": dict(self._average)}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for name, average in self._average.items():
            average.copy_(state["weights"][name])


def _reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward, FSDP keeps whole copies that would hide a change to the shards."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def rate_factor(settings: RecipeParameters, step: int) -> float:
    if step < settings.warmup_steps:
        return (step + 1) / settings.warmup_steps
    done = min(1.0, (step - settings.warmup_steps) / max(1, settings.total_steps - settings.warmup_steps))
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.lr_schedule]


def autocast(settings: RecipeParameters, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if settings.precision == "fp32" else torch.autocast(device.type, DTYPES[settings.precision])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For drawing initial weights that are the same on every rank, whatever was loaded before."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def sample_generators(batch: dict[str, Any]) -> list[torch.Generator]:
    """Noise belongs to a sample rather than to a rank, so that the number of ranks does not change the result."""
    return [torch.Generator().manual_seed(seed) for seed in batch["seed"].tolist()]


def draw_timesteps(generators: list[torch.Generator], count: int) -> torch.Tensor:
    return torch.stack([torch.randint(count, (), generator=generator) for generator in generators])


def denoising_target(scheduler: Any, clean: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
    if scheduler.config.prediction_type == "v_prediction":
        velocity: torch.Tensor = scheduler.get_velocity(clean, noise, timesteps)
        return velocity
    return clean if scheduler.config.prediction_type == "sample" else noise


def publish_final_grid(url: str, png: bytes) -> list[str]:
    Job(url).files.publish(_FINAL_GRID, png)
    return [_FINAL_GRID]


def grid_path(step: int) -> str:
    return f"samples/step-{step:06}.png"


def fit(
    run: Run,
    settings: RecipeParameters,
    model: Any,
    images: ImageFolder,
    loss_of: Loss,
    draw_grid: Callable[[], bytes],
    text_encoder_rate: float | None = None,
) -> None:
    """Train the parameters of `model` that require gradients. The others are not stored."""
    if settings.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    parallel = run.parallelize(model.train())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer_for(settings, _groups(model, text_encoder_rate))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rate_factor, settings))
    scaler = torch.amp.GradScaler(run.device.type, enabled=settings.precision == "fp16")
    ema = MovingAverage(model, settings.ema_decay) if settings.ema_decay else None
    optional: dict[str, Any] = {"ema": ema, "scaler": scaler if scaler.is_enabled() else None}
    run.track(
        model=parallel,
        optimizer=optimizer,
        scheduler=scheduler,
        omit=_rebuilt_by_loading(model),
        **{name: value for name, value in optional.items() if value is not None},
    )
    for step in run.steps(
        settings.total_steps,
        data=images,
        batch_size=settings.batch_size,
        accumulate=settings.accumulate,
        workers=settings.workers,
        collate=by_shape,
    ):
        total = torch.zeros((), device=run.device)
        parts = [part for batch in step.batches for part in batch]
        if images.has_buckets and run.world_size > 1:
            parts = _as_many_as_other_ranks(parts)
        for number, (part, share) in enumerate(parts, 1):
            with _exchanging_gradients(parallel, number == len(parts)):
                loss = loss_of(parallel, part) * (share * step.weight) / len(step.batches)
                scaler.scale(loss).backward()
            total += loss.detach()
        if settings.max_grad_norm is not None:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(trainable, settings.max_grad_norm)
        run.log(loss=total, learning_rate=scheduler.get_last_lr()[0])
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        if ema:
            ema.update()
        if settings.sample_every and step.every(settings.sample_every):
            _publish_grid(run, model, ema, draw_grid, step.index + 1)


def _groups(model: torch.nn.Module, text_encoder_rate: float | None) -> list[dict[str, Any]]:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    text = [trainable.pop(name) for name in list(trainable) if text_encoder_rate and name.startswith("text_encoder")]
    return [{"params": list(trainable.values())}, *([{"params": text, "lr": text_encoder_rate}] if text else [])]


def _rebuilt_by_loading(model: torch.nn.Module) -> list[Any]:
    """The frozen weights, and the scales that a quantized layer keeps beside them."""
    own = {name for name, _ in (*model.named_parameters(remove_duplicate=False), *model.named_buffers())}
    scales = [f"model.{key}" for key in model.state_dict() if key not in own]
    return [*(parameter for parameter in model.parameters() if not parameter.requires_grad), *scales]


def _as_many_as_other_ranks(parts: list[tuple[Any, float]]) -> list[tuple[Any, float]]:
    """Ranks talk in each pass through the model, so one with fewer shapes repeats a part, with no weight."""
    torch.distributed.all_reduce(most := torch.tensor(len(parts)), torch.distributed.ReduceOp.MAX)
    return [*parts, *[(parts[0][0], 0.0)] * (int(most) - len(parts))]


def _exchanging_gradients(model: torch.nn.Module, now: bool) -> AbstractContextManager[Any]:
    """Keeps DDP from exchanging gradients until a step's last batch, since only their sum is needed."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not now else nullcontext()


def _publish_grid(run: Run, model: Any, ema: MovingAverage | None, draw_grid: Callable[[], bytes], step: int) -> None:
    if run.rank > 0 and not isinstance(model, FSDPModule):
        return
    with run.evaluating(), ema.applied() if ema else nullcontext():
        model.eval()
        run.publish(grid_path(step), draw_grid())
        model.train()
    _reshard(model)
