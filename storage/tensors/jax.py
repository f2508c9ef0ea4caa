"""JAX state as dicts of NumPy arrays, which read anywhere, and back into the shape of a freshly built pytree."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepsafe.storage.errors import BadInput, titled_lines

_KEY_FIELDS = {"key_data", "key_impl"}


def is_jax(value: Any) -> bool:
    """Whether it is a JAX array, or a class registered as a pytree node, such as Flax's TrainState."""
    jax = sys.modules.get("jax")
    if jax is None or value is None or isinstance(value, dict | list | tuple):
        return False
    return isinstance(value, jax.Array) or bool(jax.tree_util.is_tree_node(type(value)))


def to_plain(tree: Any) -> Any:
    """Nested dicts keyed by field name or position. An array that is replicated over devices appears once."""
    import jax

    root: dict[Any, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        *parents, last = ("root", *map(_key, path))
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = _plain_leaf(leaf, _name(path))
    return root.get("root", {})


def _plain_leaf(leaf: Any, name: str) -> Any:
    import jax

    if not isinstance(leaf, jax.Array):
        return leaf
    if leaf.is_deleted():
        raise BadInput(f"Cannot save {name}: its buffer was donated to a jitted call. Save what that call returned.")
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise BadInput(f"Cannot save {name}: it is sharded over several hosts, and JAX state is saved from one.")
    if _is_typed_key(leaf):
        return {"key_data": np.asarray(jax.random.key_data(leaf)), "key_impl": str(jax.random.key_impl(leaf))}
    return np.asarray(leaf)


def rebuild(template: Any, loaded: Any) -> Any:
    """`loaded`, with JAX's own types and placement wherever `template` has them. The rest is left as it is."""
    if "jax" not in sys.modules:
        return loaded
    if is_jax(template) or (hasattr(template, "_fields") and _holds_jax(template)):
        return restore(template, loaded)
    if isinstance(template, Mapping) and isinstance(loaded, dict):
        for key in template.keys() & loaded.keys():  # not `update`, which adds up in a Counter
            loaded[key] = rebuild(template[key], loaded[key])
    elif isinstance(template, list | tuple) and type(loaded) in (list, tuple) and len(template) == len(loaded):
        return type(loaded)(map(rebuild, template, loaded))
    return loaded


def _holds_jax(tree: tuple[Any, ...]) -> bool:
    """optax's empty states count, so that their classes come back too."""
    return not tree or any(map(is_jax, sys.modules["jax"].tree.leaves(tree)))


def restore(template: Any, saved: Any) -> Any:
    """A pytree with the template's structure and devices, and the saved values. Names and shapes must agree."""
    import jax

    pairs, structure = jax.tree.flatten_with_path(template)
    fresh = {_name(path): leaf for path, leaf in pairs}
    values = flatten(saved)
    shapes = {name: (_shape(values[name]), _shape(leaf)) for name, leaf in fresh.items() if name in values}
    problems = {
        "Missing from the checkpoint": [name for name in fresh if name not in values],
        "Only in the checkpoint": [name for name in values if name not in fresh],
        "Of another shape": [f"{name} (was {old}, is {new})" for name, (old, new) in shapes.items() if old != new],
    }
    if lines := titled_lines(problems):
        raise BadInput(f"The JAX state differs from the checkpoint. Build it as it was saved.{lines}")
    return structure.unflatten([_restored_leaf(leaf, values[name]) for name, leaf in fresh.items()])


def flatten(saved: Any, name: str = "") -> dict[str, Any]:
    """Leaves by dotted name, so that 0 and "0", or a list and Flax's dict of positions, are the same."""
    if isinstance(saved, tuple) and hasattr(saved, "_fields"):
        saved = dict(zip(saved._fields, saved, strict=True))
    elif isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if not isinstance(saved, Mapping) or saved.keys() == _KEY_FIELDS:
        return {} if saved is None else {name: saved}
    parts = (flatten(part, f"{name}.{key}" if name else str(key)) for key, part in saved.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def _restored_leaf(fresh: Any, saved: Any) -> Any:
    import jax

    data = saved["key_data"] if isinstance(saved, Mapping) else saved
    if not isinstance(fresh, jax.Array):
        # TrainState.step starts as a Python number, and the first jitted call makes it a weakly typed array.
        return _array(data, weak=True) if type(fresh) in (int, float) and isinstance(data, np.ndarray) else data
    array = _array(data, weak=getattr(fresh, "weak_type", False))
    if _is_typed_key(fresh):
        kind = saved["key_impl"] if isinstance(saved, Mapping) else jax.random.key_impl(fresh)
        array = jax.random.wrap_key_data(array, impl=kind)
    return jax.device_put(array, fresh.sharding) if fresh.committed else array


def _array(data: Any, weak: bool) -> Any:
    import jax.numpy as jnp

    array = jnp.asarray(data)
    if weak and array.ndim == 0 and (weakly := jnp.asarray(array.item())).dtype == array.dtype:
        return weakly
    return array


def _is_typed_key(value: Any) -> bool:
    jax = sys.modules["jax"]
    return isinstance(value, jax.Array) and bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _shape(value: Any) -> list[int]:
    if _is_typed_key(value):
        value = sys.modules["jax"].random.key_data(value)
    return list(np.shape(value["key_data"] if isinstance(value, Mapping) else value))


def _key(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), str(entry))


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(str(_key(entry)) for entry in path)
