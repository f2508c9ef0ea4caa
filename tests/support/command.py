"""Running the `stepsafe` command."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from stepsafe.cli import main

COMMAND = str(Path(sys.executable).with_name("stepsafe"))
ROOT = Path(__file__).parents[2]


@dataclass
class Result:
    returncode: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def stepsafe(*arguments, timeout=600, **options):
    """Run the installed command in a session of its own."""
    done = subprocess.run(
        [COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        start_new_session=True,
        **options,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def invoke(*arguments):
    """Run the command in this process, which saves the imports."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())
