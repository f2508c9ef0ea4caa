import signal

import pytest


@pytest.fixture(autouse=True)
def _commands_hear_ctrl_c():
    """A shell that starts the tests in the background has them ignore SIGINT, and every process would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
