"""A storage writer and reader for torch.distributed.checkpoint, with atomic commits, hashes, fencing and no pickle.

dcp.save(state, storage_writer=StepsafeWriter("s3://bucket/runs/mine", step, keep_last=3))
dcp.load(state, storage_reader=StepsafeReader("s3://bucket/runs/mine"))
"""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.history import CheckpointId, Position
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.ranks import Ranks
from stepsafe.storage.store import Captured, CheckpointStore
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.loading import for_planner, perform
from stepsafe.storage.tensors.shards import shards_by_path
from stepsafe.storage.tensors.snapshot import Snapshot
from stepsafe.storage.tensors.staging import Stager
from stepsafe.storage.tensors.tree import LocalShards

_RANK_TIMEOUT = 1800


@dataclass(frozen=True)
class _Place:
    """Where a rank's files go."""

    identity: Identity
    position: Position
    rank: int


# By job. They last as long as the process: a claim for every save would let a stale process take the job back.
_checkpointers: dict[str, Checkpointer] = {}
_saving: set[str] = set()
_stagers: dict[str, tuple[tuple[str, int], Stager]] = {}
_resumed_from: dict[str, CheckpointId] = {}


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class StepsafeWriter(StorageWriter):
    """Saves one step of the job at `url`. A process claims the job with its first save, which stops earlier writers."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        step: int,
        *,
        metrics: Mapping[str, float] | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._url, self._options = os.fspath(url), storage_options
        self._step, self._metrics = step, metrics
        self._retention = Retention.of(keep_last, keep_every, keep_best)

    def _job(self) -> Job:
        return Job(self._url, self._options)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._url = os.fspath(checkpoint_id or self._url)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise BadInput("One manifest commits all ranks' files, so StepsafeWriter needs use_collectives=True.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        writer = self._claimed().writer
        _saving.add(writer.claim.stream.job.url)
        identity, position = writer.claim.stream.identity, writer.next_position
        return [replace(plan, storage_data=_Place(identity, position, rank)) for rank, plan in enumerate(plans)]

    def _claimed(self) -> Checkpointer:
        job = self._job()
        if earlier := _checkpointers.get(job.url):
            earlier.writer.claim.fence()
            if job.url not in _saving:
                return earlier
        # After a save that broke off, its file names must never be used again, so that takes a new claim.
        checkpointer = Checkpointer(job, retention=self._retention)
        checkpointer.claim()
        if (entry := _resumed_from.pop(job.url, None)) in checkpointer.writer.history:
            checkpointer.writer.continue_from(entry)
        _checkpointers[job.url] = checkpointer
        return checkpointer

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        sharded: dict[str, LocalShards] = {}
        results = []
        for item in plan.items:
            if item.tensor_data is None:
                results.append(WriteResult(item.index, 0, _plain_value(item, planner)))
            elif isinstance(tensor := planner.resolve_data(item), torch.Tensor) and tensor.numel():
                whole = LocalShards(tuple(item.tensor_data.size), tensor.dtype, [])
                sharded.setdefault(item.index.fqn, whole).shards.append(
                    (item.tensor_data.chunk.offsets, tensor.detach())
                )
        place: _Place = plan.storage_data
        stager = self._stager(place)
        written = stager.start(
            Snapshot.of(sharded, layout=stager.layout), f"{place.position.name}-r{place.rank}"
        ).write()
        return _done([*results, WriteResult(MetadataIndex(""), written.bytes_written, written)])

    def _stager(self, place: _Place) -> Stager:
        """One for each claim, since a save may reuse only the files of the save before it."""
        job, claim = self._job(), (place.identity.id, place.position.claim_number)
        if job.url in _stagers and _stagers[job.url][0] != claim:
            _stagers.pop(job.url)[1].close()
        if job.url not in _stagers:
            _stagers[job.url] = claim, Stager(Stream(job, place.identity))
        return _stagers[job.url][1]

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        values = {result.index.fqn: result.storage_data for each in results for result in each[:-1]}
        flat = {
            name: LocalShards(tuple(each.size), each.properties.dtype, [])
            if isinstance(each, TensorStorageMetadata)
            else values[name]
            for name, each in metadata.state_dict_metadata.items()
        }
        state = unflatten_state_dict(flat, metadata.planner_data) if metadata.planner_data else flat
        url, written = self._job().url, [each[-1].storage_data for each in results]
        _checkpointers[url].save_now(self._step, lambda: Captured(state, self._metrics, written_by_ranks=written))
        _checkpointers[url].writer.wait()
        _saving.remove(url)


def _plain_value(item: WriteItem, planner: SavePlanner) -> Any:
    if isinstance(planner, DefaultSavePlanner):
        return planner.lookup_object(item.index)
    pickled: Any = planner.resolve_data(item)
    return torch.load(io.BytesIO(pickled.getvalue()), weights_only=True)


class StepsafeReader(StorageReader):
    """Reads the given step, or the newest checkpoint that verifies. `step` is then None if nothing was ever saved.

    Without a step, every rank must make one: each checks some of the files, and they agree.
    """

    def __init__(
        self, url: str | os.PathLike[str], step: int | None = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._checkpoints = CheckpointStore(url, storage_options=storage_options)
        self._entry = (
            self._newest() if step is None else self._checkpoints.stream().find(self._checkpoints.history(), step)
        )
        self.step = self._entry.step if self._entry else None

    def _newest(self) -> CheckpointId | None:
        ranks = Ranks(_RANK_TIMEOUT)

        def verify_own_files(entry: CheckpointId) -> None:
            for name, file in list(self._checkpoints.manifest(entry).contents.files.items())[ranks.rank :: ranks.size]:
                self._checkpoints.stream().data_file(name, file)

        try:
            entry = Checkpointer(self._checkpoints.job, ranks=ranks).restore(verify_own_files)
        finally:
            ranks.close()
        if entry is not None:
            _resumed_from[self._checkpoints.url] = entry  # so that a damaged newer one leaves the history
        return entry

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise BadInput("StepsafeReader has its URL and step already. Leave out checkpoint_id.")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def read_metadata(self) -> Metadata:
        if self._entry is None:
            raise BadInput(f"{self._checkpoints.url} has no checkpoint. Load only if the reader's `step` is not None.")
        self._values, paths = flatten_state_dict(self._checkpoints.outline(self._entry).state)
        self._contents = self._checkpoints.manifest(self._entry).contents
        self._stored = shards_by_path(self._contents)
        described: dict[str, Any] = {
            name: for_planner(self._contents, self._stored[name]) if name in self._stored else BytesStorageMetadata()
            for name in self._values
        }
        return Metadata(described, planner_data=paths)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        reads = []
        for item in plan.items:
            name = item.storage_index.fqn
            if item.type == LoadItemType.BYTE_IO:
                # The planner takes only a pickle. This one is made here, from plain values, and never stored.
                torch.save(self._values[name], pickled := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(pickled.getvalue()))
            else:
                reads.append((self._stored[name], item, planner.resolve_tensor(item).detach()))
        perform(self._checkpoints.stream(), self._contents, reads)
        for _, item, tensor in reads:
            planner.commit_tensor(item, tensor)
        return _done(None)
