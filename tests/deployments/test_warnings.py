"""What `deploy` only warns of."""

from types import SimpleNamespace

import fsspec

from stepsafe.deployments import deploy
from stepsafe.tasks.specs.train import TrainJob


def test_a_store_that_only_the_pool_can_open_is_no_reason_to_refuse(monkeypatch, caplog):
    def lacks_its_package(*_arguments, **_options):
        raise ImportError("Please install gcsfs")

    monkeypatch.setattr(fsspec, "url_to_fs", lacks_its_package)
    monkeypatch.setattr(deploy.pools, "is_remote", lambda *_: True)
    spec = TrainJob(name="far", store="gs://box/runs", recipe="package.module:train")
    deploy._check_job(spec, remote=True)
    deploy._warn(None, SimpleNamespace(name="gpus"), spec, {})
    assert "could not be checked from this machine" in caplog.text
