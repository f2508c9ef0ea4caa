"""The flow that runs a program as it is."""

from prefect import flow

from stepsafe.flows.flow_run import FlowResult, run_as_flow
from stepsafe.flows.run_names import run_name
from stepsafe.tasks.programs.job import run_command
from stepsafe.tasks.specs.command import CommandJob


@flow(name="command", flow_run_name=run_name, persist_result=False)
def command(job: CommandJob) -> FlowResult:
    """Run a training program with no edit. Running the same job again resumes it, and ends with the same bytes."""
    return run_as_flow(run_command, job)
