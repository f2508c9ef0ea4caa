import glob
import os
import shutil
import signal
import subprocess
import tempfile

import pytest

from tests.support.processes import free_port
from tests.support.stack import OUR_WORKER, SHORT_WINDOWS, Stack, eventually


@pytest.fixture
def postgres():
    """The URL of a fresh server, or None where Postgres is not installed."""
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if initdb is None:
        assert not os.environ.get("STEPSAFE_TESTS_SKIP_NOTHING"), "needs Postgres installed"
        yield None
        return
    tools, port = os.path.dirname(os.path.realpath(initdb)), free_port()
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        subprocess.run([initdb, "-D", "data", "-U", "tests", "-A", "trust", "-E", "UTF8", "-N"], check=True, **options)
        listen = ["-h", "127.0.0.1", "-p", str(port)]
        command = [f"{tools}/postgres", "-D", "data", "-k", folder, "-F", *listen]
        with subprocess.Popen(command, start_new_session=True, **options) as server:
            try:
                eventually(lambda: subprocess.run([f"{tools}/pg_isready", "-q", *listen]).returncode == 0)
                yield f"postgresql://tests@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGQUIT)


@pytest.fixture
def hasty_stack(tmp_path, postgres, monkeypatch, request):
    """A server and a pool worker, with short recovery windows. The worker is ours, unless the test asks for another."""
    for name, value in SHORT_WINDOWS.items():
        monkeypatch.setenv(name, value)
    with Stack(tmp_path, worker=getattr(request, "param", (*OUR_WORKER, "--lost-after", "20s"))) as stack:
        stack.start_server(postgres)
        stack.start_worker()
        yield stack
