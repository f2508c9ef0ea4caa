"""A Flax loop under stepsafe: a small denoiser of points on a circle, with dropout, AdamW and an EMA.

    stepsafe run examples/train-flax.yaml

The state is replicated over every local device, and each batch is split between them.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stepsafe

ANGLES = np.linspace(0, 2 * np.pi, 256, endpoint=False, dtype=np.float32)
CIRCLE = np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)


class Denoiser(nn.Module):
    @nn.compact
    def __call__(self, points: jax.Array, training: bool) -> jax.Array:
        hidden = nn.silu(nn.Dense(64)(points))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not training)(hidden))


class TrainState(train_state.TrainState):
    ema: Any
    dropout_key: jax.Array
    epoch: int


def initial_state(seed: int, learning_rate: float) -> TrainState:
    model = Denoiser()
    weights_key, dropout_key = jax.random.split(jax.random.key(seed))
    params = model.init(weights_key, CIRCLE[:1], training=False)["params"]
    optimizer = optax.adamw(optax.linear_schedule(learning_rate / 10, learning_rate, 50))
    return TrainState.create(
        apply_fn=model.apply, params=params, tx=optimizer, ema=params, dropout_key=dropout_key, epoch=0
    )


@jax.jit
def train_step(state: TrainState, points: jax.Array, epoch: int) -> tuple[TrainState, jax.Array]:
    next_key, dropout_key, noise_key = jax.random.split(state.dropout_key, 3)
    noisy = points + 0.2 * jax.random.normal(noise_key, points.shape)

    def loss_of(params: Any) -> jax.Array:
        denoised = state.apply_fn({"params": params}, noisy, training=True, rngs={"dropout": dropout_key})
        return jnp.mean((denoised - points) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    state = state.apply_gradients(grads=gradients, dropout_key=next_key, epoch=epoch)
    return state.replace(ema=optax.incremental_update(state.params, state.ema, 0.01)), loss


def train(run: stepsafe.Run, total_steps: int = 1000, learning_rate: float = 3e-3) -> None:
    mesh = Mesh(jax.local_devices(), ("batch",))
    everywhere, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    state = stepsafe.Holder(jax.device_put(initial_state(run.seed, learning_rate), everywhere))
    run.track(state=state)

    for step in run.steps(total_steps, data=CIRCLE, batch_size=96, collate=np.stack):
        state.value, loss = train_step(state.value, jax.device_put(step.batches[0], split), step.epoch)
        run.log(loss=loss)
