"""Ranks on loopback, forked with the environment that torchrun would give them."""

import os

from tests.support.processes import free_port, start


def _as_rank(rank, size, port, function, args, kwargs):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    return function(*args, **kwargs)


def start_ranks(size, function, *args, **kwargs):
    port = free_port()
    return [start(_as_rank, rank, size, port, function, args, kwargs) for rank in range(size)]


def on_ranks(size, function, *args, **kwargs):
    return [process.result() for process in start_ranks(size, function, *args, **kwargs)]
