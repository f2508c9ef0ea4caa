"""The copies of one command that `srun` has started. Those that name the same job are its ranks.

They meet in the store, which is all that they are sure to share. Rank 0 leads: it alone counts retries and requeues,
and it tells the others when to try again.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import JobFailed, StepsafeError, StoreError, in_words
from stepsafe.tasks.process.child_process import LOOPBACK, on_one_machine

logger = logging.getLogger(__name__)

MEETING_SECONDS = 120
_POLL_SECONDS = 0.5
_CALL = "call"


class Crew:
    def __init__(self, url: str) -> None:
        self.rank, self.size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
        store, _, self._name = url.rpartition("/")
        step = (os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
        self._files, self._folder = open_files(f"{store}/.srun"), f"{self._name}/{'.'.join(step)}"
        self._call: dict[str, Any] = {}

    @staticmethod
    @contextmanager
    def meeting(url: str) -> Iterator[Crew | None]:
        """Yields None if this process has the job to itself."""
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) == 1 or "SLURM_PROCID" not in os.environ:
            yield None
            return
        crew = Crew(url)
        try:
            yield crew if crew._meet() else None
        finally:
            if crew.rank == 0:
                crew.dismiss()

    def _meet(self) -> bool:
        self._files.publish(f"{self._folder}/{self.rank}", b"")
        deadline = time.monotonic() + MEETING_SECONDS
        while not self._is_dismissed(names := self._names()):
            if (count := sum(map(str.isdecimal, names))) == self.size:
                break
            if time.monotonic() > deadline and count == 1:
                logger.warning("No other task of this srun has named %s, so this one runs it alone.", self._name)
                self.dismiss()
                return False
            if time.monotonic() > deadline:
                raise JobFailed(
                    f"Only {count} of srun's {self.size} tasks reached {self._name} within "
                    f"{in_words(MEETING_SECONDS)}. Give all the same job, in a store that every node shares."
                )
            time.sleep(_POLL_SECONDS)
        return True

    def _names(self) -> set[str]:
        return set(self._files.list(self._folder))

    def _is_dismissed(self, names: set[str]) -> bool:
        return str(self.rank) not in names

    def dismiss(self) -> None:
        """Let the others go. This also removes what killed crews of the job have left."""
        with suppress(StoreError):
            self._files.delete_tree(self._name)
            self._files.delete_if_empty()

    def call_up(self) -> None:
        """Rank 0 asks the others for one more try."""
        self._call = {**(self._call or self._address()), "number": self._call.get("number", 0) + 1}
        self._files.publish(f"{self._folder}/{_CALL}", json.dumps(self._call).encode())

    def follow(self, work: Callable[[], object], patience: float) -> None:
        """Make each try that rank 0 asks for. After each, it has `patience` seconds to say what follows."""
        deadline = float("inf")
        while not self._is_dismissed(self._names()):
            with suppress(FileNotFoundError):
                if (call := json.loads(self._files.read(f"{self._folder}/{_CALL}"))) != self._call:
                    self._call = call
                    self._try(work)
                    deadline = time.monotonic() + patience
            if time.monotonic() > deadline:
                raise JobFailed(f"Rank 0 of {self._name} has been silent for {in_words(patience)}. Its log says why.")
            time.sleep(_POLL_SECONDS)

    def _try(self, work: Callable[[], object]) -> None:
        try:
            work()
        except StepsafeError as error:
            if not error.retryable:
                raise
            logger.warning("rank %d: %s. Waiting for rank 0 to try again.", self.rank, str(error).rstrip("."))

    def environment(self) -> dict[str, str]:
        """What torchrun would give this rank. It is known from the first call on."""
        # With --gpus-per-task, each task sees only its own GPU.
        has_own_gpu = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
        return {
            **(on_one_machine() if self._call["host"] == LOOPBACK else {}),
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": "0" if has_own_gpu else os.environ.get("SLURM_LOCALID", "0"),
            "MASTER_ADDR": self._call["host"],
            "MASTER_PORT": str(self._call["port"]),
        }

    @staticmethod
    def _address() -> dict[str, Any]:
        is_one_node = os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1"
        host = LOOPBACK if is_one_node else os.environ.get("MASTER_ADDR") or socket.gethostname()
        with socket.create_server((LOOPBACK, 0)) as unused:
            return {"host": host, "port": unused.getsockname()[1]}
