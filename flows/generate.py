"""The generation flow."""

import os
from functools import partial

from prefect import flow
from prefect.runtime import flow_run

from stepsafe.flows.flow_run import FlowResult, run_as_flow, run_name
from stepsafe.flows.generation_workers import spread
from stepsafe.tasks.generation.job import run_generation, run_share
from stepsafe.tasks.generation.lanes import Share
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.specs.generate import GenerateJob


def _run_name() -> str:
    share = flow_run.get_parameters().get("share")
    return run_name() if share is None else f"{run_name()}, worker {dict(share)['index'] + 1} of {dict(share)['of']}"


@flow(name="generate", flow_run_name=_run_name, persist_result=False)
def generate(job: GenerateJob, share: Share | None = None) -> FlowResult:
    """Generate images, video or audio. Running the same job again resumes it, in mid-denoising if need be.

    Args:
        job: What to generate, and where to keep it.
        share: Leave this empty. A job with several workers sets it on the runs that it starts.
    """
    if share is not None:
        return run_as_flow(partial(run_share, share=share), job)
    return run_as_flow(_run_or_spread, job)


def _run_or_spread(job: GenerateJob, runner: Runner) -> Outcome:
    deployment, workers = os.environ.get("STEPSAFE_WORKER_DEPLOYMENT"), job.resources.workers
    # This run has been given no GPU, even if its parameters now ask for one worker.
    return run_generation(job, runner, partial(spread, deployment, workers, runner) if deployment else None)
