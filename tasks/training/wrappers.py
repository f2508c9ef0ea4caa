"""Looking through DDP, DataParallel, torch.compile and Accelerate, which may come and go between attempts."""

from __future__ import annotations

from typing import Any

from torch import nn

# By name, because importing these classes takes seconds.
_WRAPPED_IN = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}
_ACCELERATED = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}
_CHECKPOINTED = "_checkpoint_wrapped_module"  # torch leaves this one out of keys by itself


def without_accelerate(value: Any) -> Any:
    attribute = _ACCELERATED.get(type(value).__name__)
    return value if attribute is None else getattr(value, attribute)


def plain_key(root: nn.Module, key: str) -> str:
    """A state_dict key as it would be with no wrappers. Text is never matched: a real child may be named `module`."""
    kept = []
    module: nn.Module | None = root
    for name in key.split("."):
        if module is not None and name != _CHECKPOINTED:
            module = module._modules.get(_CHECKPOINTED, module)
        if module is None or name != _wrapped_in(module):
            kept.append(name)
        module = None if module is None else module._modules.get(name)
    return ".".join(kept)


def is_compiled(root: nn.Module) -> bool:
    return any(_wrapped_in(module) == "_orig_mod" or module._compiled_call_impl for module in root.modules())


def regroups_gradients(root: nn.Module) -> bool:
    wrappers = [module for module in root.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
    return any(wrapper.static_graph or not wrapper.find_unused_parameters for wrapper in wrappers)


def _wrapped_in(module: nn.Module) -> str | None:
    return next((_WRAPPED_IN[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in _WRAPPED_IN), None)
