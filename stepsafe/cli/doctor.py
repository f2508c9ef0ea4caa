"""The command that checks a machine's set-up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict

from stepsafe.cli import output
from stepsafe.cli.options import JsonFlag
from stepsafe.storage.backends import default_store, open_files
from stepsafe.storage.backends.health import Check, check_store
from stepsafe.storage.errors import BadInput, StepsafeError


def doctor(store: str | None = None, /, *, pool: str = "stepsafe", as_json: JsonFlag = False) -> int:
    """Check the store, the Prefect API, the work pool and the device. Exits 1 if one of them fails.

    Example: `stepsafe doctor s3://bucket/runs`

    Args:
        store: A folder or URL. By default STEPSAFE_STORE, or else ./runs.
        pool: The work pool that deployments go to.
    """
    files = open_files(store or default_store())
    checks = [*check_store(files), *_check_prefect(pool), _check_device()]
    files.delete_if_empty()
    ok = all(check.result != "failed" for check in checks)
    if as_json:
        output.show_json({"ok": ok, "store": files.url, "checks": [asdict(check) for check in checks]})
    else:
        output.show(f"store: {files.url}", style="bold")
        output.show_table(["check", "result", ""], [[check.name, check.result, check.detail] for check in checks])
    return 0 if ok else 1


def _check_prefect(pool: str) -> Iterator[Check]:
    from stepsafe.deployments.api import connected

    try:
        with connected() as client:
            yield Check("Prefect API", "ok", str(client.api_url.copy_with(userinfo=b"")))
            if pool not in [each.name for each in client.read_work_pools()]:
                yield Check("work pool", "warning", f'there is no pool "{pool}"; `stepsafe up` makes one')
            elif online := [each for each in client.read_workers_for_work_pool(pool) if each.status.value == "ONLINE"]:
                yield Check("work pool", "ok", f'"{pool}" has {len(online)} workers online')
            else:
                yield Check("work pool", "warning", f'"{pool}" has no worker online, so its runs will wait')
    except BadInput:
        yield Check("Prefect API", "ok", "none is configured: `run` embeds one, and `deploy` needs `stepsafe up`")
    except StepsafeError as error:
        yield Check("Prefect API", "failed", str(error))


def _check_device() -> Check:
    import torch

    from stepsafe.tasks.devices import resolve_device

    device = resolve_device("auto")
    try:
        torch.ones(8, 8, device=device).matmul(torch.ones(8, 8, device=device)).cpu()
    except RuntimeError as error:
        return Check("device", "failed", f"{device} cannot compute: {error}")
    name = f" ({torch.cuda.get_device_name()})" if device == "cuda" else ""
    return Check("device", "ok", f"{device}{name}, torch {torch.__version__}")
