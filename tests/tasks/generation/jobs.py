"""Run generation jobs without paying for a fresh interpreter each time."""

import json
import pkgutil

from stepsafe.storage.errors import AttemptFailed, Paused, StepsafeError, Superseded
from stepsafe.tasks.generation.job import run_generation
from stepsafe.tasks.process import child
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.specs.generate import GenerateJob


class InProcess:
    """A supervisor whose child is this process. Calls cross as JSON, and end the child where they would a real one."""

    def __init__(self, calls):
        self.calls = calls

    def call(self, function, /, **arguments):
        self.calls.append(function.partition(":")[2])
        try:
            return json.loads(json.dumps(pkgutil.resolve_name(function)(**json.loads(json.dumps(arguments)))))
        except StepsafeError as error:
            if error.retryable or isinstance(error, Paused | Superseded):
                self.close(error)
            raise
        except RuntimeError as error:
            self.close(error)
            raise AttemptFailed(str(error)) from error

    def interrupt(self):
        pass

    def close(self, error=None):
        child.lifetime.__exit__(type(error) if error else None, error, None)


class InProcessRunner(DirectRunner):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def _new_supervisor(self, *_):
        return InProcess(self._calls)


class Jobs:
    """A store in a folder. `calls` names what the last run asked of its child."""

    def __init__(self, folder, **defaults):
        self.folder, self.defaults, self.calls = folder, defaults, []
        self.path = folder / "runs" / "job"
        self.outputs = self.path / "outputs"

    def spec(self, **fields):
        fields = {"name": "job", "store": "runs", "steps": 4, "retries": 0, **self.defaults, **fields}
        return GenerateJob.model_validate(fields, context={"folder": self.folder})

    def run(self, **fields):
        self.calls = []
        with InProcessRunner(self.calls) as runner:
            return run_generation(self.spec(**fields), runner)

    def write(self, name="job.json", **fields):
        path = self.folder / name
        path.write_text(self.spec(**fields).model_dump_json(exclude_unset=True)[:-1] + ', "kind": "generate"}')
        return path

    def index(self, name="job"):
        lines = (self.folder / "runs" / name / "outputs/index.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    def write_rows(self, name, rows):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    def files(self, name="job"):
        return {path.name: path.read_bytes() for path in (self.folder / "runs" / name / "outputs").iterdir()}
