"""Reading batches in loader workers, so that what each worker holds after each batch is known and can be put back."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ..carried import Path, generator_paths, generator_states, set_generator_states
from .samplers import Seed, set_epoch
from .streams import StreamPosition

Request = tuple[Any, ...]
"""The name of a reader's method, then its arguments. An empty request only passes the turn to the next worker."""


@dataclass
class Reply:
    batch: Any = None
    size: int = 0
    """How many samples were read. It is 0 where there is no batch."""
    state: Mapping[str, Any] | None = None
    """What has changed in the state of the loader worker that replies."""
    collate_seed: Sequence[Any] | None = None
    """Set where `batch` is a list of samples that are still to be collated."""
    exact: bool = True
    error: BaseException | None = None

    def pin_memory(self) -> Reply:
        return replace(self, batch=pin_memory(self.batch))


class Reader(Dataset[Reply]):
    """Answers requests. Each loader worker has a copy; with no workers, it runs in the loop's process."""

    errors: tuple[type[BaseException], ...] = ()
    """These reach the loop as they are. torch would turn their message into a traceback."""

    def __init__(self, data: Any, collate: Callable[[Any], Any], seed: Seed) -> None:
        self.data, self.collate, self.seed = data, collate, seed

    def __getitem__(self, request: Request) -> Reply:
        try:
            reply: Reply = getattr(self, request[0])(*request[1:]) if request else Reply()
        except self.errors as error:
            return Reply(error=error)
        return reply

    def state(self) -> dict[str, Any]:
        raise NotImplementedError


def fetches_batches(data: Any) -> bool:
    """Whether the data set has a `__getitems__` that does more than call `__getitem__` for each index."""
    while getattr(type(data), "__getitems__", None) is Subset.__getitems__:
        data = data.dataset
    return callable(getattr(data, "__getitems__", None))


class IndexReader(Reader):
    """Reads a map-style data set. Its state is that of the generators that the data set and `collate` hold."""

    _root: dict[str, Any] | None = None

    def open(self, epoch: int | None, saved: Mapping[str, Any] | None) -> Reply:
        if epoch is not None and self._root and get_worker_info():  # a persistent worker's copy is an epoch behind
            set_epoch(epoch, self.seed, self.data)
        self._root = {"data": self.data, "collate": self.collate}
        set_generator_states(self._root, saved.get("generators", {}) if saved else {})
        self._paths: list[Path] = generator_paths(self._root)
        self._has_read = False
        return self._reply(None, 0)

    def samples(self, keys: Sequence[Any], seeds: Sequence[Sequence[Any]]) -> Reply:
        samples = []
        for key, seed in zip(keys, seeds, strict=True):
            self.seed(*seed)
            samples.append(self.data[key])
        return self._reply(self.collate(samples), len(keys))

    def together(self, keys: Sequence[Any], seeds: Sequence[Sequence[Any]]) -> Reply:
        self.seed(*seeds[0])
        return self._reply(self.collate(self.data.__getitems__(keys)), len(keys))

    def ready_made(self, key: Any, seed: Sequence[Any]) -> Reply:
        self.seed(*seed)
        return self._reply(self.collate(self.data[key]), 1)

    def _reply(self, batch: Any, size: int) -> Reply:
        if size and not self._has_read:  # some data sets make their generator at first use
            self._paths, self._has_read = generator_paths(self._root), True
        return Reply(batch, size, self.state() if self._paths and get_worker_info() else None)

    def state(self) -> dict[str, Any]:
        return {"generators": generator_states(self._root, self._paths)} if self._paths else {}


class StreamReader(Reader):
    """Reads an iterable data set."""

    _position: StreamPosition | None = None

    def open(self, epoch: int, saved: Mapping[str, Any] | None) -> Reply:
        worker = get_worker_info()
        self._position = self._position or StreamPosition(self.data, self.seed, worker.id if worker else 0)
        if saved is None:
            self._position.begin(epoch)
        exact = saved is None or self._position.resume(saved)
        return Reply(state=self._position.state(whole=False) if worker else None, exact=exact)

    def take(self, count: int, least: int, keep: Callable[[list[Any]], Any] | None) -> Reply:
        """Read `count` samples, and drop them if there are fewer than `least`.

        `keep` chooses what goes to `collate`. Without it, the samples come back as they are.
        """
        assert self._position is not None
        samples, worker = self._position.take(count), get_worker_info()
        state = self._position.progress() if worker else None
        if len(samples) < least:
            return Reply(state=state)
        seed = "collate", self._position.epoch, self._position.offset, worker.id if worker else 0
        if keep is None:
            return Reply(samples, len(samples), state, collate_seed=seed)
        return Reply(self.collated(keep(samples), seed), len(samples), state)

    def collated(self, samples: Any, seed: Sequence[Any]) -> Any:
        self.seed(*seed)
        return self.collate(samples)

    def state(self) -> dict[str, Any]:
        assert self._position is not None
        return self._position.state()


class Workers:
    """Sends requests to `count` loader workers in turn, and returns the replies in the same order.

    `options` are a DataLoader's. `state` is always that after the last reply that was returned, however far the
    workers have read ahead.
    """

    def __init__(self, reader: Reader, count: int, init: Callable[[int], None] | None, **options: Any) -> None:
        self._reader, self._count, self._init = reader, count, init
        self._requests = _Requests()
        self._loader: DataLoader[Reply] = DataLoader(
            reader, None, sampler=self._requests, collate_fn=unchanged, num_workers=count, **options
        )
        self._replies: Iterator[Reply] = iter(())
        self.readers, self.turn = max(count, 1), 0
        self.differ = count > 1 and init is not None
        """Whether it may matter which worker reads a batch."""

    def start(
        self, requests: Iterable[Request], epoch: int | None, seed: int, saved: Mapping[str, Any] | None = None
    ) -> bool:
        """Begin an epoch, or go on from a saved `state`. Returns False if a reader could not get back to its state."""
        states, turn = (saved["states"], saved["turn"]) if saved else ([None] * self.readers, 0)
        if not self._loader.persistent_workers:
            self.close()
        self._requests.items = chain([("open", epoch, state) for state in states], [()] * turn, requests)
        self._loader.generator = torch.Generator().manual_seed(seed)
        self._loader.worker_init_fn = partial(_prepare_worker, self._init, seed)
        self._states: list[dict[str, Any]] = [{} for _ in states]
        self._replies, self.turn = iter(self._loader), 0
        opened = [next(self) for _ in range(self.readers + turn)]
        return all(reply.exact for reply in opened)

    def __iter__(self) -> Workers:
        return self

    def __next__(self) -> Reply:
        reply = next(self._replies)
        if reply.error is not None:
            raise reply.error
        self._states[self.turn].update(reply.state or {})
        self.turn = (self.turn + 1) % self.readers
        return reply

    def state(self) -> dict[str, Any]:
        states = [dict(state) for state in self._states] if self._count else [self._reader.state()]
        return {"turn": self.turn, "states": states}

    def close(self) -> None:
        # Left to the interpreter's exit, this would wait for ever on workers that ignore SIGTERM.
        if shut_down := getattr(self._replies, "_shutdown_workers", None):
            shut_down()


class _Requests:
    """A sampler whose items can be replaced between epochs, so that persistent workers stay."""

    items: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.items


def unchanged(value: Any) -> Any:
    return value


def _prepare_worker(init: Callable[[int], None] | None, seed: int, worker: int) -> None:
    # A signal to the process group must not break the step that is about to be saved. Workers end with their parent.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The user's code expects to find its own data set, and its own loader's seed, in get_worker_info().
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.data)
    object.__setattr__(info, "seed", seed + worker)
    torch.default_generator.manual_seed(seed + worker)
    if init is not None:
        init(worker)
