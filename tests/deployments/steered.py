"""The test's side of steered_recipe.py."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.storage.store import CheckpointStore
from tests.support.processes import start
from tests.support.stack import eventually

RECIPE = Path(__file__).with_name("steered_recipe.py")


def _result(url):
    store = CheckpointStore(url)
    checkpoint = store.load()
    weights = {name: tensor.numpy().tobytes() for name, tensor in checkpoint.state["model"].items()}
    return checkpoint.step, weights, [row["loss"] for row in store.log()]


def _train_undisturbed():
    import stepsafe
    from tests.deployments.steered_recipe import train

    with tempfile.TemporaryDirectory() as folder:
        with stepsafe.Run(f"{folder}/job", seed=0) as run:
            train(run)
        return _result(f"{folder}/job")


@functools.cache
def undisturbed():
    """The step, weights and losses of the recipe run in one go, with no supervisor and no Prefect."""
    return start(_train_undisturbed).result()


class SteeredJob:
    """20 steps, saved every 5. A hold at step 7 waits there with 7 steps computed and 5 saved."""

    def __init__(self, folder, name, store=None, holds=(), **keys):
        self.folder = Path(folder) / name
        self.control = self.folder / "control"
        self.control.mkdir(parents=True)
        self.recipe = Path(shutil.copy(RECIPE, self.folder / "recipe.py"))
        self.file = self.folder / "job.json"
        self.url = f"{store or self.folder / 'runs'}/{name}"
        job = {"kind": "train", "name": name, "store": self.url.rpartition("/")[0], "recipe": "recipe.py:train"}
        self.file.write_text(json.dumps({**job, "checkpoint": {"every_steps": 5}, **keys}))
        self._seen = 0
        for place in holds:
            (self.control / f"hold-{place}").touch()

    def deploy(self, stack, *options):
        return stack.deploy(self.file, "--job-variable", f"env.CONTROL={self.control}", *options)

    def trace(self):
        path = self.control / "trace"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def steps_computed(self):
        return [visit["place"] for visit in self.trace() if visit["place"] != "load"]

    def reach(self, place, saved=None):
        """Wait for the next visit of a place, and return the visitor's pids."""

        def visits():
            return [
                (index, visit)
                for index, visit in enumerate(self.trace())
                if index >= self._seen and visit["place"] == place
            ]

        index, visit = eventually(visits, what=lambda: f"{self.url} to reach {place}: {self.trace()[-1:]}")[0]
        self._seen = index + 1
        if saved is not None:
            self.await_saved(saved)
        return visit

    def reached_at(self, place):
        """The Unix time of its last visit there."""
        return (self.control / f"reached-{place}").stat().st_mtime

    def await_saved(self, step):
        eventually(lambda: self.status().step == step, what=lambda: f"step {step} in {self.status()}")

    def release(self, place):
        (self.control / f"hold-{place}").unlink()

    def status(self):
        return job_status(Job(self.url))

    def resumed_from(self):
        return [attempt.resumed_from for attempt in self.status().attempts]

    def assert_same_as_undisturbed(self):
        assert self.status().state == "finished"
        assert _result(self.url) == undisturbed()
