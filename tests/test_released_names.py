"""Names that programs, examples and stored deployments use, and names in strings, which no linter follows."""

import inspect
import pkgutil
import re

import pytest

import stepsafe
from tests.support.command import ROOT

RELEASED = [
    *(f"stepsafe:{name}" for name in stepsafe.__all__),
    *(f"stepsafe.storage:{name}" for name in ("Checkpoint", "CheckpointStore", "Writer")),
    "stepsafe.storage.dcp:StepsafeReader",
    "stepsafe.storage.dcp:StepsafeWriter",
    "stepsafe.cli:main",
    "stepsafe.storage.job:Job",
    "stepsafe.storage.removal:remove_job",
    "stepsafe.storage.status:committed_steps",
    "stepsafe.tasks.specs.job_file:load_job",
    "stepsafe.tasks.devices:resolve_device",
]


def test_released_names_and_those_in_strings_resolve():
    sources = [path for top in ("flows", "stepsafe/cli", "storage", "tasks") for path in (ROOT / top).rglob("*.py")]
    text = "".join(path.read_text() for path in sources)
    in_strings = re.findall(r'"(stepsafe\.(?:tasks|flows)\.[\w.]+(?::\w+)?)"', text)
    assert len(in_strings) > 10
    for name in [*RELEASED, *in_strings]:
        assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize(
    ("entrypoint", "parameters"),
    [
        ("stepsafe.flows.generate.generate", ["job", "share"]),
        ("stepsafe.flows.train.train", ["job"]),
        ("stepsafe.deployments.rescue.rescue", ["pool", "overdue_seconds", "pending_seconds"]),
    ],
)
def test_stored_deployments_find_their_flows(entrypoint, parameters):
    module, _, name = entrypoint.rpartition(".")
    function = pkgutil.resolve_name(f"{module}:{name}").fn
    assert (function.__module__, list(inspect.signature(function).parameters)) == (module, parameters)
