"""How workers divide a job. Each starts on its own share of the batches, and then takes those that no other has."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel, Field

from stepsafe.storage.committer import holder_of
from stepsafe.storage.job import Job
from stepsafe.storage.status import done_batches, read_attempts
from stepsafe.storage.stream import Stream
from stepsafe.tasks.generation.batches import Batch
from stepsafe.tasks.generation.plan import FAILURES


class Share(BaseModel):
    """One worker's part of a job. Its parent flow run fills this in."""

    index: int = Field(ge=0, description="Which worker this is, from 0.")
    of: int = Field(gt=0, description="How many workers there are.")
    run_id: str = Field(description="The run whose budget applies.")

    def holds(self, batch: Batch) -> bool:
        return batch.number % self.of == self.index

    def free_batches(self, job: Job, batches: Sequence[Batch]) -> tuple[list[Batch], bool]:
        """Those to try next, and whether other workers are busy with any. The claim on a batch decides who gets it.

        Begun batches come first. The rest are taken from the far end of the next worker's share, where few others look.
        """
        settled, begun = {*done_batches(job), *job.records.list(FAILURES)}, set(job.streams())
        left = [batch for batch in batches if batch.stream not in settled]
        holders = {batch.number: _holder(job, batch) for batch in left if batch.stream in begun}
        attempts = read_attempts(job, settle=False)
        busy = {
            each.number for each in attempts if each.running and each.team == self.run_id and each.worker != self.index
        }
        free = [batch for batch in left if holders.get(batch.number) not in busy]
        free.sort(key=lambda batch: (batch.stream not in begun, (batch.number - self.index) % self.of, -batch.number))
        return free, len(free) < len(left)


def _holder(job: Job, batch: Batch) -> int | None:
    stream = Stream(job, job.require(), batch.stream)
    return holder_of(stream, max(stream.claim_numbers(), default=0))
