"""Route a pipeline's model and scheduler calls through a listener, and leave no trace afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, Protocol

import torch

from stepsafe.tasks.replay.components import Parts


class Listener(Protocol):
    def denoiser_called(self, name: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def scheduler_stepped(self, scheduler: Any, output: Any) -> None: ...
    def decoding(self) -> None: ...


@contextmanager
def intercepted(parts: Parts, listener: Listener) -> Iterator[None]:
    with ExitStack() as stack:
        patcher = _Patcher(listener, stack)
        for name, model in parts.denoisers.items():
            patcher.denoiser(name, model)
        for scheduler in parts.schedulers.values():
            patcher.scheduler(scheduler)
        for model in parts.decoders.values():
            patcher.decoder(model)
        yield


class _Patcher:
    def __init__(self, listener: Listener, stack: ExitStack) -> None:
        self._listener = listener
        self._stack = stack
        # Off inside a call, so that nested ones pass through, and for good at the end, since copies keep their patch.
        self._listening = True
        stack.callback(setattr, self, "_listening", False)

    def denoiser(self, name: str, model: torch.nn.Module) -> None:
        # Module.__call__ goes through _compiled_call_impl when it is set. That is outside every hook and any compiled
        # region, and stays in place while offloading hooks rewrite `forward`.
        compiled = model._compiled_call_impl
        self._set(model, "_compiled_call_impl", self._answering(name, compiled or model._call_impl))
        if compiled is None:
            self._set(model, "forward", self._answering(name, model.forward))

    def _answering(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._listening:
                return run(*args, **kwargs)
            self._listening = False
            try:
                return self._listener.denoiser_called(name, run, args, kwargs)
            finally:
                self._listening = True

        return call

    def scheduler(self, scheduler: Any) -> None:
        original = scheduler.step
        is_method = getattr(original, "__self__", None) is scheduler
        function = original.__func__ if is_method else original

        # Pipelines read this signature to decide whether to pass `generator`.
        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            output = function(*args, **kwargs)
            if self._listening:
                self._listener.scheduler_stepped(args[0] if is_method else scheduler, output)
            return output

        # deepcopy binds a method to the copy, so a copied scheduler steps itself and is still heard.
        self._set(scheduler, "step", MethodType(step, scheduler) if is_method else step)

    def decoder(self, model: Any) -> None:
        original = model.decode

        @functools.wraps(original)
        def decode(*args: Any, **kwargs: Any) -> Any:
            if self._listening:
                self._listener.decoding()
            return original(*args, **kwargs)

        self._set(model, "decode", decode)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        attributes = vars(owner)
        before = {name: attributes[name]} if name in attributes else {}
        attributes[name] = value

        @self._stack.callback
        def undo() -> None:
            if attributes.get(name) is value:  # else the pipeline has put in something newer
                del attributes[name]
                attributes.update(before)
