"""JAX state is immutable, so a run tracks a holder that the loop assigns to."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import numpy as np

from stepsafe.storage.errors import BadInput
from stepsafe.storage.tensors import jax as jax_state

Tree = TypeVar("Tree")


class Holder(Generic[Tree]):
    """Holds any pytree: arrays, PRNG keys of both kinds, optax state, a Flax TrainState.

        state = stepsafe.Holder(TrainState.create(...))
        run.track(state=state)
        for step in run.steps(1000):
            state.value = train_step(state.value)

    Restored arrays go to the devices of the ones that they replace. Pass `replicated=True` for state that has a leading
    axis with one copy for each device, as `flax.jax_utils.replicate` makes for `pmap`. One copy is then stored, and the
    run may resume on another number of devices.
    """

    def __init__(self, value: Tree, *, replicated: bool = False) -> None:
        self.value = value
        self._replicated = replicated

    def state_dict(self) -> Any:
        plain = jax_state.to_plain(self.value)
        return _one_copy(plain, "") if self._replicated else plain

    def load_state_dict(self, state: Any) -> None:
        if not self._replicated:
            self.value = jax_state.restore(self.value, state)
            return
        import jax

        def spread(fresh: Any, one: Any) -> Any:
            return jax.device_put(jax.numpy.stack([one] * len(fresh)), fresh.sharding)

        on_one_device = jax.tree.map(lambda leaf: jax.device_put(leaf, jax.local_devices()[0])[0], self.value)
        self.value = jax.tree.map(spread, self.value, jax_state.restore(on_one_device, state))


def _one_copy(plain: Any, name: str) -> Any:
    if isinstance(plain, dict):
        return {key: _one_copy(part, f"{name}.{key}".lstrip(".")) for key, part in plain.items()}
    if isinstance(plain, str):
        return plain
    if np.ndim(plain) == 0 or any(copy.tobytes() != plain[0].tobytes() for copy in plain[1:]):
        raise BadInput(
            f"{name or 'The value'} is held with replicated=True, but is not the same on every device. "
            "Keep what differs between devices in a Holder of its own, without that option."
        )
    return np.asarray(plain[0])
