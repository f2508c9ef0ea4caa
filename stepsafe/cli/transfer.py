"""Weights out, foreign checkpoints in, and copies of a job."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from stepsafe.cli.options import JsonFlag
from stepsafe.cli.output import show, show_json
from stepsafe.storage.address import parse_address
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job


def export(
    job: str,
    destination: str,
    /,
    *,
    weights: Literal["ema", "raw"] | None = None,
    form: Annotated[Literal["diffusers", "kohya"], Parameter(name="--format")] = "diffusers",
    trainable_only: bool = False,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    metadata: list[str] | None = None,
    key: str | None = None,
    batch: int | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a checkpoint's weights as a diffusers pipeline, a LoRA, or one safetensors file.

    Example: `stepsafe export runs/digits@400 digits-model`

    Args:
        job: JOB or JOB@STEP. A generation job gives its newest latents.
        destination: A folder, or a name that ends in .safetensors. A path or a URL.
        weights: Default: the moving average (ema), if the job keeps one.
        form: For a LoRA: kohya writes the names that ComfyUI and AUTOMATIC1111 read.
        trainable_only: Leave out frozen parameters and buffers.
        dtype: Convert floating-point tensors.
        metadata: KEY=VALUE for the file's header, or KEY=@FILE.json. May be repeated.
        key: Export this part of the checkpoint, such as `optimizer` or `state.params`.
        batch: Of a generation job, counted from 0. Default: the one in progress, or else the last.
    """
    header = dict(map(_header_entry, metadata or ()))
    url, step = parse_address(job)
    source = Job(url)
    source.require()
    from stepsafe.tasks.transfer import export as exporting
    from stepsafe.tasks.transfer.weights import Choice

    done = exporting.export(
        source, destination, step, Choice(key, weights, trainable_only, batch), dtype, header, form == "kohya"
    )
    if as_json:
        show_json(asdict(done))
    else:
        show(f"Exported step {done.step} of {source.url} ({done.what}, {done.tensors} tensors) to {done.destination}.")


def _header_entry(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise BadInput(f'--metadata takes KEY=VALUE, such as format=my_model_v2 or config=@config.json, not "{text}".')
    if not value.startswith("@"):
        return name, value
    try:
        return name, json.dumps(json.loads(Path(value[1:]).expanduser().read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"--metadata {name}: cannot read {value[1:]} as JSON ({error}).") from None


def import_(path: str, job: str, /, *, step: int | None = None, as_json: JsonFlag = False) -> None:
    """Make a job out of a checkpoint that other training code wrote. The source is only read, and runs no code.

    Example: `stepsafe import old-run/checkpoints runs/continued`

    Args:
        path: A checkpoint or a folder of them: a path, any fsspec URL, or org/repo/subpath on the Hub.
        job: The new job.
        step: Default: the highest complete step.
    """
    from stepsafe.tasks.transfer.importing import import_checkpoint

    summary = import_checkpoint(path, job, step)
    if as_json:
        show_json({"job": Job(job).url, **summary})
        return
    from stepsafe.storage.errors import some

    show(f"Imported step {summary['step']} of {summary['source']} ({summary['layout']}) as {Job(job).url}.")
    show(
        f"It holds {summary['tensors']} tensors and {summary['metric_rows']} rows of metrics: {some(summary['keys'])}."
    )
    if summary["preemptions"]:
        show(f"It had been preempted {summary['preemptions']} times.")
    show(f"For an exact resume it lacks {'; '.join(summary['lacks'])}.")


def mirror(job: str, destination: str, /, *, public: bool = False, as_json: JsonFlag = False) -> None:
    """Copy a job, with its checkpoints, metrics and outputs, to a second store or the Hub. Sends only what is new.

    It reads all that the destination holds, and replaces the files that are damaged.

    Example: `stepsafe mirror runs/digits s3://bucket/backup/digits`

    Args:
        job: The job to copy. It may be running, and may itself be a mirror.
        destination: The copy's own URL: a path, any fsspec URL, or hf://org/repo.
        public: Create the Hub repository as public. An existing one stays as it is.
    """
    from stepsafe.storage.mirror import mirror_job

    source = Job(job)
    source.require()
    copied, url = mirror_job(source, destination, public), Job(destination).url
    if as_json:
        show_json(
            {"job": source.url, "mirror": url, "files": copied.files, "bytes": copied.bytes, "deleted": copied.deleted}
        )
    else:
        show(f"{url} is up to date: sent {copied.files} files ({copied.bytes / 1e6:.1f} MB), deleted {copied.deleted}.")
