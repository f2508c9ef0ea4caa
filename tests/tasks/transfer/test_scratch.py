import subprocess
import sys

from stepsafe.tasks.transfer import scratch
from tests.support.processes import wait_until

KILLED = """
import os, runpy, sys
with runpy.run_path(sys.argv[1])["scratch_folder"]() as folder:
    (folder / "weights").write_text("a large copy")
    print(folder, flush=True)
    os.killpg(0, 9)
"""


def test_the_folder_goes_when_the_block_ends():
    with scratch.scratch_folder() as folder:
        (folder / "weights").touch()
    assert not folder.exists()


def test_the_folder_goes_when_its_process_group_is_killed(tmp_path):
    command = [sys.executable, "-c", KILLED, scratch.__file__]
    options = {"env": {"TMPDIR": str(tmp_path)}, "start_new_session": True, "capture_output": True, "text": True}
    killed = subprocess.run(command, **options)
    assert (killed.returncode, killed.stdout.startswith(str(tmp_path))) == (-9, True)
    wait_until(lambda: not list(tmp_path.iterdir()), timeout=30)
