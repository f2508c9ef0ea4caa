"""What happens as each Python process of a command starts. Nothing here imports torch."""

from __future__ import annotations

import _thread
import ast
import builtins
import faulthandler
import importlib
import importlib.machinery
import os
import random
import runpy
import signal
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any, NoReturn

from . import ownership, stack_dumps
from .patching import unknown_version
from .rewriting import HOOKS, compile_watched
from .wire import ADDRESS, TRACE, Wire

_RUN_SCRIPT = f"__import__({__name__!r}, fromlist=['run_script']).run_script()"
_ADAPTERS = {
    "torch": "plain",
    "accelerate.accelerator": "accelerate",
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}

_after_import: list[tuple[str, Callable[[ModuleType], object]]] = []


class _BeforeTorch:
    """The hooks of rewritten code until torch is imported. No loop can train before that."""

    @staticmethod
    def watches(_site: str) -> bool:
        return False

    @staticmethod
    def call_next(function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


def attach() -> None:
    if address := os.environ.get(ADDRESS):
        _adopt_command()
        _restart_script()
        protect(address)
    if TRACE in os.environ:
        _after_import.append(("torch", _installer("tracing")))
    _watch_imports()


def protect(address: str) -> None:
    """Have the keeper at this address protect whatever this process trains."""
    setattr(builtins, HOOKS, _BeforeTorch)
    try:
        lifeline = Wire.to(address)
    except FileNotFoundError:
        return  # the job has finished, and this is a process that it left running on purpose
    except OSError:
        os._exit(1)
    is_one_of_srun = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID") if is_one_of_srun else None)
    lifeline.send({"what": "started", "name": [rank, sys.argv]})
    _seed(lifeline.receive()["seed"])
    stack_dumps.dump_on_request()
    _outlive_sigusr1()
    _thread.start_new_thread(_die_with_keeper, (lifeline,))
    _after_import.extend((module, _installer(f"adapters.{adapter}")) for module, adapter in _ADAPTERS.items())
    _rewrite_own_files()


def _outlive_sigusr1() -> None:
    """Slurm may send it to every process, and a launcher that died of it would cost the save.

    Python does not see this handler, so Lightning, which installs its own only where there is none, still does.
    """
    faulthandler.register(signal.SIGUSR1, os.open(os.devnull, os.O_WRONLY), all_threads=False)


def _installer(name: str) -> Callable[[ModuleType], object]:
    def install(module: ModuleType) -> None:
        try:
            importlib.import_module(f".{name}", __package__).install(module)
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            library = module.__name__.partition(".")[0]
            wire = Wire.to(os.environ[ADDRESS])
            wire.send({"what": "refuse", "text": unknown_version(library, [str(error)])})
            wire.receive()
            os._exit(2)

    return install


def _die_with_keeper(lifeline: Wire) -> None:
    """A program that outlived its keeper would train on beside the next attempt, and write to the same files."""
    try:
        lifeline.receive()
    except OSError:
        os.killpg(0, signal.SIGKILL)


def _seed(seed: int) -> None:
    """Python, NumPy and torch start from an arbitrary seed. Make it the same in every attempt of this job.

    A program that sets no seed then builds the same random split again. Its own seeds replace these.
    """
    random.seed(seed)
    _after_import.append(("numpy.random", lambda module: module.seed(seed ^ 1)))
    _after_import.append(("torch", lambda module: module.default_generator.manual_seed(seed ^ 2)))


def _watch_imports() -> None:
    loader: Any = importlib.machinery.SourceFileLoader
    run = loader.exec_module

    def _call_with_frames_removed(self: Any, module: ModuleType) -> None:
        run(self, module)
        _imported(module.__name__)

    loader.exec_module = _call_with_frames_removed
    for name, _ in _after_import[:]:
        if name in sys.modules:
            _imported(name)


def _imported(name: str) -> None:
    for waiting in [each for each in _after_import if each[0] == name]:
        _after_import.remove(waiting)
        waiting[1](sys.modules[name])


def _rewrite_own_files() -> None:
    loader: Any = importlib.machinery.SourceFileLoader
    get_code = loader.get_code

    def own_or_cached(self: Any, name: str) -> CodeType:
        if ownership.is_own(name or self.name, self.path):
            return compile_watched(self.get_data(self.path), self.path)
        return get_code(self, name)  # type: ignore[no-any-return]

    loader.get_code = own_or_cached
    # A process that multiprocessing spawns reads the main script through runpy.
    vars(runpy)["compile"] = compile_watched


def _adopt_command() -> None:
    """The package that `python -m` or an installed script runs is the program, wherever it is installed."""
    if sys.argv[0] == "-m":
        names = [sys.orig_argv[-len(sys.argv)].removeprefix("-m")]
    elif _is_installed_script():
        with open(sys.argv[0], "rb") as script:
            imports = (node for node in ast.walk(ast.parse(script.read())) if isinstance(node, ast.ImportFrom))
            names = [node.module or "" for node in imports]
    else:
        return
    for name in names:
        ownership.adopt(name.partition(".")[0])


def _is_installed_script() -> bool:
    """Whether this is one of the few lines that pip writes to start a package's command."""
    script = os.path.abspath(sys.argv[0])
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    return os.path.dirname(script) in folders and os.path.isfile(script) and os.path.getsize(script) < 1000


def _restart_script() -> None:
    """Python compiles `python train.py` where no hook can reach, so start again and compile it here."""
    script = sys.argv[0]
    if script in ("-c", "-m", "-") or not os.path.isfile(script) or _is_installed_script():
        return
    if ownership.package_at(os.path.abspath(script)) or script.endswith((".zip", ".pyz", ".pyc")):
        return
    options = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "--"]
    os.execv(sys.executable, [sys.executable, *options, "-c", _RUN_SCRIPT, *sys.argv])


def run_script() -> None:
    """Run the script in `sys.argv[1]` as Python itself would."""
    del sys.argv[0]
    sys.orig_argv[:] = [word for word in sys.orig_argv if word not in ("-c", _RUN_SCRIPT)]
    file = os.path.abspath(sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    names = vars(sys.modules["__main__"])
    names.update(__file__=file, __cached__=None, __loader__=loader)
    try:
        exec(compile_watched(loader.get_data(file), file), names)
    except Exception as error:
        _fail_without_our_frames(error, file)


def _fail_without_our_frames(error: Exception, file: str) -> NoReturn:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != file:
        frames = frames.tb_next
    with suppress(Exception):
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    sys.exit(1)
