"""How our pool worker starts a flow run: `python -m stepsafe.deployments.launch KIND`."""

import os
import runpy
import sys
from contextlib import suppress

from stepsafe.tasks.kinds import KINDS
from stepsafe.tasks.process.child import starting_up
from stepsafe.tasks.process.runner import early_child

if __name__ == "__main__":
    with suppress(PermissionError):
        os.setsid()  # as under a stock worker: a signal to the terminal is the pool worker's to pass on
    # The child's imports overlap those of Prefect.
    with early_child(KINDS[sys.argv.pop()].preload):
        with starting_up():
            import prefect.engine
            import prefect.flow_engine

        runpy.run_path(prefect.engine.__file__, run_name="__main__")
