"""The `stepsafe` command. A command imports torch or Prefect only when it runs, so that looking is quick."""

from __future__ import annotations

import importlib.metadata
import os
import pkgutil
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Group, Parameter

from stepsafe.cli.output import Remarks, tell
from stepsafe.storage.errors import BadInput, Paused, StepsafeError
from stepsafe.tasks.progress import logging_to

_COMMANDS = {
    "Run": ["init:init", "run:plan", "run:run", "run:exec_", "branch:stop", "drill:drill"],
    "Deploy": ["deploy:up", "deploy:worker", "deploy:deploy", "doctor:doctor"],
    "Look": ["status:status", "inspect:ls", "inspect:show", "inspect:diff"],
    "Branch and move": ["branch:fork", "branch:rewind", "transfer:export", "transfer:import_", "transfer:mirror"],
    "Maintain": ["maintain:verify", "maintain:gc", "maintain:pin", "maintain:rm"],
}
_INTERRUPTED = 130


def build_app() -> App:
    app = App(
        name="stepsafe",
        help="Diffusion generation and training that survive being killed.\n\n"
        "Example: `stepsafe run examples/generate-cifar.yaml`",
        version=lambda: importlib.metadata.version("stepsafe"),
        default_parameter=Parameter(negative=()),
        suppress_keyboard_interrupt=False,
    )
    for title, commands in _COMMANDS.items():
        group = Group.create_ordered(title)
        for position, command in enumerate(commands):
            name = command.partition(":")[2].rstrip("_")
            app.command(pkgutil.resolve_name(f"stepsafe.cli.{command}"), name=name, group=group, sort_key=position)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A command may return a status of its own."""
    # Prefect's client reports usage from a terminal as soon as it is imported. Our commands leave that to an opt-in.
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    try:
        with logging_to(Remarks()):
            status = build_app()(
                sys.argv[1:] if arguments is None else arguments, exit_on_error=False, result_action="return_value"
            )
    except CycloptsError:
        return BadInput.exit_status
    except Paused as pause:
        tell(str(pause))
        return pause.exit_status
    except StepsafeError as error:
        tell(f"error: {error}", style="red")
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status if isinstance(status, int) else 0
