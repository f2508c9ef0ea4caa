"""What a foreign tree says about itself: its step, its metrics, its weights' names, and what it lacks."""

from __future__ import annotations

import numbers
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from stepsafe.storage.tensors.tree import leaves

_STEP_KEYS = ("completed_step", "global_step", "step", "iter_num", "iteration", "iter", "current_step")
_OUTER_WRAPPERS = ("module.", "_orig_mod.")
_NEEDED_FOR_EXACT = {
    "optimizer state": r"optim|opt_state",
    # optax keeps a schedule's counter inside the optimizer's state.
    "a learning-rate schedule": r"schedul|opt_state",
    "random generators": r"rng|random_state",
}


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def as_tensor(array: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype.name == "bfloat16":  # JAX's extension of NumPy, which torch does not know
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def is_ema(name: object) -> bool:
    return re.search(r"(?:^|[^a-z])ema(?:$|[^a-z])", str(name).lower()) is not None


def unwrapped_names(names: Collection[str]) -> dict[str, str]:
    """Each name of a state dict without DDP's and torch.compile's prefixes.

    `module` is a wrapper only when every name starts with it. Anywhere else it may be a real child.
    """
    short = {name: name for name in names}
    while short and (prefix := next((p for p in _OUTER_WRAPPERS if all(n.startswith(p) for n in short.values())), "")):
        short = {name: rest.removeprefix(prefix) for name, rest in short.items()}
    short = {name: ".".join(part for part in rest.split(".") if part != "_orig_mod") for name, rest in short.items()}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


def without_wrappers(tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(without_wrappers(item) for item in tree)
    if not isinstance(tree, dict):
        return tree
    names: dict[Any, str] = unwrapped_names(tree.keys()) if all(isinstance(key, str) for key in tree) else {}
    return {names.get(key, key): without_wrappers(value) for key, value in tree.items()}


def _number(value: Any) -> int | float | None:
    """Flax saves a replicated scalar once for each device."""
    if is_array(value) and value.ndim <= 1 and len(distinct := set(value.reshape(-1).tolist())) == 1:
        value = distinct.pop()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _recorded(state: dict[Any, Any], keys: tuple[str, ...]) -> int | None:
    holders = [state, *(state.get(name) for name in ("trainer_state", "train_state", "state", "meta"))]
    found = (_number(holder.get(key)) for holder in holders if isinstance(holder, dict) for key in keys)
    return next((int(number) for number in found if number is not None and number >= 0), None)


def recorded_step(state: dict[Any, Any]) -> int | None:
    return _recorded(state, _STEP_KEYS)


def is_near_epoch(state: dict[Any, Any], number: int) -> bool:
    """Whether this is the epoch that the tree records. Scripts count epochs from 0 or from 1."""
    return _recorded(state, ("epoch", "current_epoch")) in (number - 1, number, number + 1)


def counted_updates(state: dict[Any, Any]) -> int | None:
    """How often the optimizer has stepped, if it counts that as Adam does. Of several, the one that stepped least."""
    counts = [
        max((_number(value) or 0 for path, value in leaves(part) if path[-1:] == ("step",)), default=0)
        for key, part in state.items()
        if str(key).lower().startswith("opt") or "optim" in str(key).lower()
    ]
    return min((int(count) for count in counts if count > 0), default=None)


def metric_rows(state: dict[Any, Any], beside: Any, step: int) -> list[dict[str, Any]]:
    """One row for each step up to this one. `beside` is a metrics.json, as columns or as rows."""
    points: list[Any] = []
    if isinstance(beside, dict) and isinstance(beside.get("step"), list):
        columns = {name: values for name, values in beside.items() if isinstance(values, list)}
        columns = {name: values for name, values in columns.items() if len(values) == len(beside["step"])}
        points += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    points += _items(beside)
    if isinstance(trainer := state.get("trainer_state"), dict):
        points += _items(trainer.get("log_history"))
    results = (result for result in _items(state.get("eval_results")) if len(_items(result)) == 2)
    points += [{**values, "step": at} for at, values in results if isinstance(values, dict)]
    rows: dict[int, dict[str, Any]] = {}
    for point in points:
        named = point.items() if isinstance(point, dict) else ()
        values = {str(name): number for name, value in named if (number := _logged(value)) is not None}
        if (at := values.pop("step", None)) is not None and at <= step and at % 1 == 0:
            rows.setdefault(int(at), {"step": int(at)}).update(values)
    return [rows[at] for at in sorted(rows)]


def _logged(value: Any) -> int | float | None:
    """Metrics that have been through a table may be text."""
    if not isinstance(value, str):
        return _number(value)
    try:
        return float(value)
    except ValueError:
        return None


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def earlier_preemptions(state: dict[Any, Any]) -> int:
    return int(_number(state.get("preemption_count")) or 0)


def lacking(state: dict[Any, Any]) -> list[str]:
    """What an exact resume needs and this tree does not hold. No layout records the order of the data."""
    names = {
        str(key).lower()
        for path, value in leaves(state)
        if value is not None
        for key in path[:2]
        if "." not in str(key)
    }
    absent = [what for what, pattern in _NEEDED_FOR_EXACT.items() if not any(re.search(pattern, n) for n in names)]
    return [*absent, "the order of the data and the position in it"]


def lookup(tree: Any, path: str) -> Any:
    """The part at a dotted path, or None. A state dict's own keys hold dots, so a path may also be their prefix."""
    if not path:
        return tree
    if not isinstance(tree, Mapping | list | tuple):
        return None
    items = {str(key): value for key, value in (tree.items() if isinstance(tree, Mapping) else enumerate(tree))}
    for key, value in items.items():
        if path == key or path.startswith(f"{key}."):
            return lookup(value, path[len(key) + 1 :])
    return {key[len(path) + 1 :]: value for key, value in items.items() if key.startswith(f"{path}.")} or None
