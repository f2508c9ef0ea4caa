"""Train one job for each learning rate, and compare them in a table. Run it again to resume them all.

python examples/sweep-flow.py examples/train-digits.yaml runs 3e-4 1e-3 3e-3
"""

import statistics
import sys

from prefect import flow, task, unmapped
from prefect.artifacts import create_table_artifact
from prefect.task_runners import ThreadPoolTaskRunner

import stepsafe
from stepsafe.flows.train import train
from stepsafe.storage import CheckpointStore

LAST_STEPS = 50


@task(task_run_name="learning rate {rate}")
def trial(rate: float, file: str, store: str):
    name = f"{stepsafe.load_job(file, store).name}-lr-{rate:g}"
    job = stepsafe.load_job(file, store, [f"name={name}", f"parameters.learning_rate={rate}"])
    trained = train(job)
    losses = [row["loss"] for row in CheckpointStore(job.url).log()[-LAST_STEPS:]]
    return {
        "learning rate": rate,
        "loss": round(statistics.mean(losses), 5) if losses else None,
        "state": "finished" if trained.finished else "paused",
        "checkpoint": trained.checkpoint,
    }


# One at a time, since they share a GPU.
@flow(task_runner=ThreadPoolTaskRunner(max_workers=1))
def sweep(file: str, store: str, rates: list[float]):
    """A rate at which training fails, as by overflowing, gets a row too."""
    results = trial.map(rates, unmapped(file), unmapped(store)).result(raise_on_failure=False)
    rows = [
        {"learning rate": rate, "loss": None, "state": f"failed: {row}", "checkpoint": None}
        if isinstance(row, Exception)
        else row
        for rate, row in zip(rates, results, strict=True)
    ]
    create_table_artifact(rows, key="sweep", description=f"The mean loss of each job's last {LAST_STEPS} steps")
    return rows


if __name__ == "__main__":
    for row in sweep(sys.argv[1], sys.argv[2], list(map(float, sys.argv[3:]))):
        print(row)
