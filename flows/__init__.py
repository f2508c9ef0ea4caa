"""Prefect flows: the tasks of a job as Prefect sees them, and what the UI shows."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect import Flow


def flow_of(kind: str) -> Flow[..., Any]:
    """Each kind of job has a flow of its name in a module of its name. Stored deployments rely on that."""
    flow: Flow[..., Any] = pkgutil.resolve_name(f"{__name__}.{kind}:{kind}")
    return flow
