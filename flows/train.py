"""The training flow."""

from prefect import flow

from stepsafe.flows.flow_run import FlowResult, run_as_flow
from stepsafe.flows.run_names import run_name
from stepsafe.tasks.specs.train import TrainJob
from stepsafe.tasks.training.job import run_training


@flow(name="train", flow_run_name=run_name, persist_result=False)
def train(job: TrainJob) -> FlowResult:
    """Train a model. Running the same job again resumes it, and ends with the weights of an undisturbed run.

    It also returns when the job has only paused. The result has `finished`, and `checkpoint` as JOB@STEP.
    """
    return run_as_flow(run_training, job)
