"""Starts programs by forking from a process that has done their imports, which saves ten seconds a start.

    python forking.py serve SOCKET MODULE...       # any Python, with or without stepsafe
    python forking.py run SOCKET RANKS SCRIPT...   # behaves as `python SCRIPT...`, or as torchrun

Each program still gets the agent as a real one does, from the sitecustomize on its PYTHONPATH.
"""

import contextlib
import json
import os
import socket
import sys


def run(address, ranks, *argv):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        request = json.dumps([dict(os.environ), os.getcwd(), int(ranks), argv]).encode()
        socket.send_fds(connection, [request], [1, 2])
        status = int(connection.recv(16) or 1)
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(address, *modules):
    import gc
    import importlib
    import signal

    gc.disable()
    for name in modules:
        module, _, attribute = name.partition(":")
        getattr(importlib.import_module(module), attribute or "__name__")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        connection = listener.accept()[0]
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            launch(connection)
        connection.close()


def launch(connection):
    request, outputs, _, _ = socket.recv_fds(connection, 1 << 20, 2)
    environment, folder, ranks, argv = json.loads(request)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children = []
    for rank in range(ranks):
        if ranks > 1:
            numbers = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": ranks,
                "LOCAL_WORLD_SIZE": ranks,
                "GROUP_RANK": 0,
            }
            environment |= {name: str(value) for name, value in (numbers | {"MASTER_PORT": port}).items()}
            environment |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_RUN_ID": "tests"}
        if not (pid := os.fork()):
            connection.close()
            become(environment, folder, outputs, argv)
        children.append(pid)
    status = 0
    for _ in children:
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            break
    for pid in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, 9)
    try:
        connection.sendall(str(status).encode())
    finally:
        os._exit(0)


def become(environment, folder, outputs, argv):
    import importlib.util
    import runpy
    import traceback
    import types

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(outputs[0], 1)
    os.dup2(outputs[1], 2)
    status = 0
    try:
        if "STEPSAFE_KEEPER" in environment or "STEPSAFE_TRACE" in environment:
            sys.modules["__main__"] = types.ModuleType("__main__")
            sys.argv, sys.path[0] = ["-c", *argv], ""
            site = os.path.join(environment["PYTHONPATH"].split(os.pathsep)[0], "sitecustomize.py")
            spec = importlib.util.spec_from_file_location("sitecustomize", site)
            spec.loader.exec_module(importlib.util.module_from_spec(spec))
        if "STEPSAFE_KEEPER" in environment:
            sys.modules["_stepsafe.startup"].run_script()
        else:
            sys.argv, sys.path[0] = list(argv), os.path.dirname(os.path.abspath(argv[0]))
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    {"run": run, "serve": serve}[sys.argv[1]](*sys.argv[2:])
