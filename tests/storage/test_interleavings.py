"""Writers, readers, pins and collectors, interleaved request by request, with lost replies, kills and damage."""

import contextlib
import queue
import threading
import uuid

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from stepsafe import BadInput, CorruptCheckpoint, JobChanged, Superseded
from stepsafe.storage import CheckpointStore, collector
from stepsafe.storage.collector import collect_garbage
from stepsafe.storage.job import Job
from stepsafe.storage.tensors import loading
from tests.storage.helpers import assert_same, flip_bit, intercept, state_of


@pytest.fixture(autouse=True)
def _one_request_at_a_time(monkeypatch):
    monkeypatch.setattr(loading, "READERS", 1)


class Killed(BaseException):
    pass


class Actor:
    """A thread that stops before each request, until it is told how that request fares."""

    def __init__(self, url, work):
        self._orders, self._reports = queue.Queue(), queue.Queue()
        self._killed = False
        self.done = False
        threading.Thread(target=self._live, args=(intercept(CheckpointStore(url), self._gate), work)).start()
        self._await_report()
        assert not self.done, "the work made no request that could be interleaved"

    def step(self, fate="succeed"):
        self._orders.put(fate)
        self._await_report()

    def _await_report(self):
        report = self._reports.get(timeout=120)
        self.done = report != "waiting"
        if isinstance(report, BaseException):
            raise report

    def _live(self, store, work):
        try:
            with contextlib.suppress(Killed):
                work(store)
            self._reports.put("done")
        except BaseException as error:
            self._reports.put(error)

    @contextlib.contextmanager
    def _gate(self, operation, path):
        if not self._killed:
            self._reports.put("waiting")
            fate = self._orders.get()
            self._killed = fate == "kill"
        if self._killed:
            raise Killed
        yield
        if fate == "lose reply":
            raise ConnectionResetError


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.url = f"memory://{uuid.uuid4().hex}"
        Job(self.url).identify("train", {"seed": 0})
        self.observer = CheckpointStore(self.url)
        self.actors = []
        self.acknowledged = []
        self.pinned = set()
        self.damaged_files = set()
        self.files_of = {}

    def spoiled(self, entry):
        return bool(self.files_of[entry] & self.damaged_files)

    def check_load(self, store):
        """It must be as new as all that was acknowledged before it began, unless that has been damaged."""
        promised = list(self.acknowledged)
        try:
            checkpoint = store.load()
        except CorruptCheckpoint:
            assert self.damaged_files
            checkpoint = None
        if checkpoint:
            assert_same(checkpoint.state, state_of(checkpoint.step, shared=checkpoint.entry.claim_number % 2))
        assert checkpoint or self.damaged_files or not promised
        if promised and not self.spoiled(max(self.acknowledged)):
            assert checkpoint.entry >= max(promised)
        return checkpoint

    @precondition(lambda self: len(self.actors) < 4)
    @rule(saves=st.integers(1, 4), keep_last=st.integers(1, 3))
    def start_writer(self, saves, keep_last):
        def write(store):
            writer = store.writer(keep_last=keep_last)
            try:
                with writer:
                    promised = list(self.acknowledged)
                    checkpoint = writer.resume()
                    assert self.damaged_files or not promised or checkpoint.entry >= max(promised)
                    first = checkpoint.step + 1 if checkpoint else 1
                    for step in range(first, first + saves):
                        entry = writer.save(
                            step, state_of(step, writer.claim.number % 2), log=[{"step": step}]
                        ).result()
                        writer.wait()
                        self.acknowledged.append(entry)
            except Superseded:
                assert len(self.observer.job.files.list(self.observer.stream().claims)) > writer.claim.number
            except CorruptCheckpoint:
                assert self.damaged_files

        self.actors.append(Actor(self.url, write))

    @precondition(lambda self: self.actors and len(self.actors) < 5)
    @rule(role=st.sampled_from(["read", "collect", "pin", "be_refused"]), which=st.integers(0, 5))
    def start_bystander(self, role, which):
        def collect(store):
            try:
                collect_garbage(store.job)
            except CorruptCheckpoint:
                assert self.damaged_files

        def pin(store):
            if history := store.history():
                with contextlib.suppress(BadInput):
                    collector.pin(store.stream(), entry := history[which % len(history)])
                    self.pinned.add(entry)

        def be_refused(store):
            with contextlib.suppress(JobChanged):
                store.job.identify("train", {"seed": 1})
                raise AssertionError("the job was redefined")

        work = {"read": self.check_load, "collect": collect, "pin": pin, "be_refused": be_refused}[role]
        self.actors.append(Actor(self.url, work))

    @precondition(lambda self: self.actors)
    @rule(turns=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 14)), min_size=1, max_size=6))
    def interleave(self, turns):
        for who, requests in turns:
            self.advance(who, ["succeed"] * requests)

    @precondition(lambda self: self.actors)
    @rule(who=st.integers(0, 4), fate=st.sampled_from(["lose reply", "lose reply", "lose reply", "kill"]))
    def misfortune(self, who, fate):
        self.advance(who, [fate, "succeed", "succeed"])

    def advance(self, who, fates):
        if self.actors:
            actor = self.actors[who % len(self.actors)]
            for fate in fates:
                if not actor.done:
                    actor.step(fate)
                    self.note_manifests()
            self.actors = [actor for actor in self.actors if not actor.done]

    def note_manifests(self):
        stream = self.observer.stream()
        for entry in set(stream.listing().entries) - set(self.files_of):
            self.files_of[entry] = set(stream.manifest(entry).contents.files)

    @precondition(lambda self: len(self.acknowledged) > 3 and not self.damaged_files)
    @rule(which=st.integers(0, 5))
    def damage(self, which):
        stream = self.observer.stream()
        names = sorted(stream.files.list(stream.data))
        self.damaged_files.add(name := names[which % len(names)])
        flip_bit(stream.files, f"{stream.data}/{name}")

    @invariant()
    def the_newest_acknowledged_checkpoint_loads_with_its_metrics(self):
        if checkpoint := self.check_load(store := CheckpointStore(self.url)):
            assert store.log(checkpoint.entry) == [{"step": step} for step in range(1, checkpoint.step + 1)]

    @invariant()
    def history_and_pins_have_all_their_files(self):
        stream = self.observer.stream()
        listing = stream.listing()
        assert self.pinned <= set(listing.entries)
        present = set(stream.files.list(stream.data))
        for entry in {*listing.history(), *self.pinned}:
            assert self.files_of[entry] <= present

    def teardown(self):
        for actor in self.actors:
            if not actor.done:
                actor.step("kill")
        self.observer.job.files.delete_tree("")


TestStore = pytest.mark.e2e(Store.TestCase)
TestStore.settings = settings(max_examples=60, stateful_step_count=40)
