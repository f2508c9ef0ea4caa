"""The commands and code of docs/migrating.md, in order, on a sample."""

import re
import shlex

from stepsafe.storage import CheckpointStore
from tests.support.command import ROOT, invoke
from tests.tasks.transfer.test_continuing import DATA, build


def test_import_go_on_and_mirror(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample("torch-steps").rename("old-run")
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL):
        if language == "sh":
            for line in code.splitlines():
                assert invoke(*shlex.split(line)[1:]).returncode == 0, line
        elif code.startswith("import"):
            exec(code, {"build": build, "dataset": DATA, "loss_of": lambda model, batch: model(batch)["loss"]})
    assert [row["step"] for row in CheckpointStore("backup/continued").log()] == [900, 1000, 1001, 1002]
