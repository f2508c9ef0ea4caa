"""Generation jobs with quantized models, values that overflow, and devices that vanish or break."""

import threading
from collections import Counter

import diffusers as d
import numpy as np
import pytest
import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.attempts import Attempt
from stepsafe.storage.errors import AttemptFailed, BadInput, JobChanged, JobFailed
from stepsafe.storage.job import Job
from stepsafe.tasks import media
from stepsafe.tasks.generation import child
from stepsafe.tasks.generation.encoding import files_of
from stepsafe.tasks.generation.items import items_of
from stepsafe.tasks.generation.lanes import Lanes
from stepsafe.tasks.generation.outputs import Outputs
from stepsafe.tasks.generation.plan import FAILURES, Plan
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.progress import Progress, report
from tests.support.command import invoke
from tests.tasks.generation import builders
from tests.tasks.generation.jobs import Jobs
from tests.tasks.generation.test_job_options import check
from tests.tasks.generation.test_jobs import generators, pause, steps_computed
from tests.tasks.replay.helpers import pixels


def test_every_batch_of_an_int8_model_is_the_plain_call(tmp_path):
    jobs = Jobs(tmp_path, pipeline=f"{builders.__name__}:int8", count=2)
    jobs.run()
    plain = builders.int8()(generator=generators(1)[0], num_inference_steps=4).images[0]
    np.testing.assert_array_equal(pixels(jobs.outputs / "00001.png"), np.asarray(plain))


def test_torchao_from_a_job_file(sd_jobs, sd_model):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup

    def torchao(**arguments):
        return {"quantization": {"backend": "torchao", "arguments": arguments}}

    for message, fields in {
        'Did you mean "Int8WeightOnlyConfig"': torchao(quant_type="Int8WeightOnly"),
        'Did you mean "group_size"': torchao(quant_type="Int8WeightOnlyConfig", groupsize=8),
        "such as PerRow": torchao(quant_type="Int8WeightOnlyConfig", granularity=8),
    }.items():
        with pytest.raises(BadInput, match=message):
            sd_jobs.run(**fields)
    config = d.TorchAoConfig(IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(8)))
    quantization = d.PipelineQuantizationConfig(quant_mapping={"unet": config})
    pipe = d.DiffusionPipeline.from_pretrained(sd_model, quantization_config=quantization, dtype=torch.float32)
    assert any(hasattr(parameter, "__tensor_flatten__") for parameter in pipe.unet.parameters())
    check(sd_jobs, pipe, **torchao(quant_type="IntxWeightOnlyConfig", weight_dtype="int4", granularity={"PerGroup": 8}))


@pytest.fixture
def overflowing(tmp_path):
    return Jobs(tmp_path, pipeline=f"{builders.__name__}:overflowing", prompts=["a fox"], dtype="float16")


@pytest.mark.parametrize(("model", "steps"), [("unet", 1), ("vae", 4)])
def test_an_overflow_fails_at_once_and_a_wider_dtype_mends_the_job(model, steps, overflowing, monkeypatch):
    monkeypatch.setenv("OVERFLOW", model)
    with pytest.raises(JobFailed, match=f"item 0: {model} .* not finite .* in bfloat16 or float32"):
        overflowing.run(retries=3)
    assert steps_computed(overflowing) == [steps]
    assert not list(overflowing.path.rglob("*.png"))
    assert invoke("verify", overflowing.path).returncode == 0
    overflowing.run(dtype="float32")
    assert pixels(overflowing.outputs / "00000.png").std() > 0


def test_weights_may_be_mended_only_while_nothing_is_saved(overflowing, monkeypatch):
    monkeypatch.setenv("OVERFLOW", "vae")
    with pytest.raises(JobFailed, match="not finite"):
        overflowing.run()
    monkeypatch.delenv("OVERFLOW")
    with pytest.raises(JobFailed, match="1 of 2 items"):
        overflowing.run(prompts=["a fox", {"prompt": "an owl", "height": 3, "width": 3}])
    monkeypatch.setenv("OVERFLOW", "vae")
    with pytest.raises(JobChanged, match="other weights"):
        overflowing.run(prompts=["a fox", "an owl"])


@pytest.mark.parametrize("field", ["images", "frames", "audios"])
def test_no_kind_of_output_may_hold_infinity(field):
    output = type("Output", (), {field: [np.array([[0, np.inf]])]})
    with pytest.raises(media.Overflow):
        files_of(object(), output, {}, [{"index": 0}], None)


@pytest.mark.parametrize("resources", [{}, {"devices": "all"}])
def test_auto_never_moves_a_job_down_to_the_cpu(resources, ddpm_jobs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    pause(ddpm_jobs, 1, count=1)
    job = Job(ddpm_jobs.path)
    assert job.records.get("device") == "cpu"
    if resources:  # as the first release left a job that ran on a GPU
        job.records.delete("device")
        Attempt.begin(job, details={"device": "cuda:0"}).end()
    else:
        job.records.put("device", "cuda")
    with pytest.raises(JobFailed, match="ran on cuda, and PyTorch finds only a CPU"):
        ddpm_jobs.run(count=1, resources=resources)
    with pytest.raises(AttemptFailed, match="ran on cuda"):
        child.load(
            ddpm_jobs.spec(count=1, resources=resources).model_dump(mode="json"),
            {"device": "cpu", "lane": [0, 1], "team": None, "worker": 0},
        )
    assert sum(steps_computed(ddpm_jobs)) == 1
    ddpm_jobs.run(count=1, resources={"device": "cpu"})
    assert len(ddpm_jobs.index()) == 1


class Machine(DirectRunner):
    """Runs the real lanes on scripted children. `fails(gpu, batch)` says which calls crash; loading has batch None."""

    def __init__(self, folder, fails, gpus, count):
        super().__init__()
        self.stopping.wait = lambda _delay: self.stopping.is_set()
        self.spec = Jobs(folder, model="a/model", count=count, retries=2).spec()
        self.job = Job(self.spec.url)
        self.job.identify("generate", {})
        self.fails, self.devices = fails, [f"cuda:{index}" for index in range(gpus)]
        self.tries, self.outputs = Counter(), Outputs(self.job, Plan())

    def run(self):
        plan = Plan().after(Plan().amendment(self.job, self.spec, items_of(self.spec)[0]))
        lanes = Lanes(self.spec, self.job, self, plan, {}, self.outputs.add)
        self._first_round = threading.Barrier(len(self.devices), timeout=60)
        lanes.run(self.devices)
        return [batch.number for batch in lanes.failed]

    def supervisor(self, *_):
        return self

    def close(self):
        pass

    def call(self, _function, place, assignment=None, **_):
        gpu, batch = place["lane"][0], assignment and assignment["batch"]["number"]
        self.tries[gpu, batch] += 1
        assert self.tries[gpu, batch] < 20, "it is tried for ever"
        if batch is not None:
            if (
                sum(count for (each, taken), count in list(self.tries.items()) if each == gpu and taken is not None)
                == 1
            ):
                self._first_round.wait()  # so that every device gets a batch
            report(Progress(1, 4))
            # As if another device had committed a step meanwhile.
            with CheckpointStore(self.job, stream=f"batch-9000{gpu}").writer() as writer:
                writer.save(self.tries.total(), {})
        if self.fails(gpu, batch):
            raise AttemptFailed("CUDA error: uncorrectable ECC error")
        return {"rows": [], "steps": 4, "new_steps": 4}


@pytest.mark.parametrize("count", [2, 6])
def test_a_broken_devices_batch_goes_to_a_healthy_one(count, tmp_path, caplog):
    machine = Machine(tmp_path, lambda gpu, batch: gpu == 1 and batch is not None, gpus=2, count=count)
    assert (machine.run(), len(machine.outputs.rows)) == ([], count)
    assert [tries for (gpu, batch), tries in machine.tries.items() if gpu == 1 and batch is not None] == [3]
    assert "cuda:1 gets no more batches" in caplog.text


def test_a_batch_that_fails_on_two_devices_fails_alone(tmp_path, caplog):
    machine = Machine(tmp_path, lambda _gpu, batch: batch == 0, gpus=3, count=8)
    assert (machine.run(), len(machine.outputs.rows)) == ([0], 7)
    assert [tries for (_, batch), tries in machine.tries.items() if batch == 0] == [3, 3]
    assert machine.job.records.get(f"{FAILURES}/batch-00000").startswith("on cuda:")
    assert "no more batches" not in caplog.text


def test_devices_that_cannot_load_the_model_are_named(tmp_path):
    with pytest.raises(JobFailed, match="no device that works") as failure:
        Machine(tmp_path, lambda *_: True, gpus=2, count=2).run()
    assert all(f"load the model on cuda:{gpu} failed 3 times" in str(failure.value) for gpu in (0, 1))


def test_a_lone_device_is_given_up_and_the_next_run_tries_other_batches_first(tmp_path):
    def machine():
        return Machine(tmp_path, lambda _gpu, batch: batch in (0, 1, 2), gpus=1, count=5)

    with pytest.raises(JobFailed, match="cuda:0: 3 batches in a row failed on it"):
        machine().run()
    again = machine()
    assert (again.run(), len(again.outputs.rows)) == ([0, 1, 2], 2)
