"""Train for one night, judge what that has given, and show all nights side by side.

    python examples/nightly-flow.py examples/train-digits.yaml examples/judge-digits.yaml runs --steps 150

With --cron, it is deployed to the pool of `stepsafe up` instead.
"""

import argparse
import base64
import io
import json
import statistics
from pathlib import Path

import fsspec
from PIL import Image, ImageOps
from prefect import flow, task
from prefect.artifacts import create_markdown_artifact

import stepsafe
from stepsafe.flows.generate import generate
from stepsafe.flows.train import train

MOST_NIGHTS, MOST_PROMPTS = 7, 12


@flow(log_prints=True)
def nightly(training_file: str, judging_file: str, store: str, steps: int | None = None):
    """`steps` replaces the training job's own budget of steps."""
    training = stepsafe.load_job(training_file, store, [f"budget.max_steps={steps}"] if steps else [])
    trained = train(training)
    if trained.checkpoint is None:
        print("The night ended before the first step, so there is nothing to judge.")
        return
    # The flow returns when the budget is spent too. Only `finished` says that this is the final model.
    print(f"{'Finished' if trained.finished else 'Paused'} at {trained.checkpoint}.")

    name = f"{training.name}-judged"
    changes = {"name": f"{name}-{trained.completed_steps:08d}", "model": trained.checkpoint}
    judged = generate(stepsafe.load_job(judging_file, store, [f"{key}={json.dumps(changes[key])}" for key in changes]))
    if judged.finished:
        compare_nights(f"{training.store}/{name}", trained.finished)


@task
def compare_nights(prefix: str, is_final: bool):
    files, path = fsspec.url_to_fs(prefix)
    nights = {}
    for index in sorted(files.glob(f"{path}-{'[0-9]' * 8}/outputs/index.jsonl"))[-MOST_NIGHTS:]:
        folder = index.removesuffix("/index.jsonl")
        rows = [json.loads(line) | {"folder": folder} for line in files.cat_file(index).splitlines()]
        nights[f"step {int(folder.removesuffix('/outputs')[-8:])}"] = {row["id"]: row for row in rows}
    tonight = list(nights.values())[-1]

    def picture(row):
        image, data = Image.open(io.BytesIO(files.cat_file(f"{row['folder']}/{row['file']}"))), io.BytesIO()
        ImageOps.contain(image.convert("RGB"), (128, 128)).save(data, "jpeg")
        return f"![output](data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()})"

    def mean(night, score):
        values = [row["scores"][score] for row in night.values() if row["scores"].get(score) is not None]
        return f"{statistics.mean(values):.4g}" if values else ""

    table = [["", *nights], ["---"] * (len(nights) + 1)]
    for score in next(iter(tonight.values()))["scores"]:
        table.append([f"mean {as_text(score)}", *(mean(night, score) for night in nights.values())])
    for name, row in list(tonight.items())[:MOST_PROMPTS]:
        pictures = (picture(night[name]) if name in night else "" for night in nights.values())
        table.append([as_text(row["prompt"] or name), *pictures])
    title = "### Training has finished" if is_final else "### Training goes on"
    create_markdown_artifact("\n".join([title, "", *(f"| {' | '.join(row)} |" for row in table)]), key="nights")


def as_text(text):
    """So that Markdown reads no link, tag or cell into it."""
    return "".join(each if each.isalnum() or each == " " else f"&#{ord(each)};" for each in " ".join(text.split()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("training_file", "judging_file", "store"):
        parser.add_argument(argument, type=lambda text: text if "://" in text else str(Path(text).resolve()))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--cron")
    parameters = vars(parser.parse_args())
    if cron := parameters.pop("cron"):
        source = flow.from_source(Path(__file__).resolve().parent, "nightly-flow.py:nightly")
        # The tag has `stepsafe worker` restart a run that is killed.
        source.deploy(
            "nightly",
            work_pool_name="stepsafe",
            cron=cron,
            parameters=parameters,
            tags=["stepsafe"],
            concurrency_limit=1,
        )
    else:
        nightly(**parameters)
