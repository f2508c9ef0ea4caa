"""Each way to save a dict of tensors. All make it durable, and all load into tensors that already exist."""

import contextlib
import mmap
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from stepsafe.storage import CheckpointStore

warnings.filterwarnings("ignore", module="torch.distributed")


def done():
    """What a save that blocks until it is durable leaves to wait for."""


class Contender:
    name = ""
    # A limit shows what the hardware can do. It is no checkpoint, so it is not loaded.
    limit = False

    def __init__(self, place, state):
        self.place = place

    def path(self, step):
        return f"{self.place}/{step}"

    def save(self, step, state):
        """Return when training may go on, with a function that returns when the save is durable."""
        raise NotImplementedError

    def load(self, step, into):
        raise NotImplementedError

    def settle(self):
        """Finish housekeeping, so that it runs into nobody's figures."""

    def tidy(self, step):
        path = Path(self.path(step))
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def close(self):
        pass


def sync(path):
    for each in (path, os.path.dirname(path)):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def copy_into(into, loaded):
    torch._foreach_copy_(list(into.values()), [loaded[name] for name in into])


class Stepsafe(Contender):
    name = "stepsafe"

    def __init__(self, place, state, frozen=(), **options):
        self.place, self.frozen = place, frozen
        self.writer = CheckpointStore(place).writer(keep_last=2, **options)
        self.writer.prepare(state, frozen)

    def save(self, step, state):
        return self.writer.save(step, state, frozen=self.frozen).result

    def load(self, step, into):
        CheckpointStore(self.place).load(into=into)

    def tidy(self, step):
        pass

    def settle(self):
        self.writer.wait()

    def close(self):
        self.writer.close()


class TorchSave(Contender):
    name = "torch.save"

    def save(self, step, state):
        torch.save(state, self.path(step))
        sync(self.path(step))
        return done

    def load(self, step, into):
        copy_into(into, torch.load(self.path(step), mmap=True))


class Safetensors(Contender):
    name = "safetensors"

    def save(self, step, state):
        safetensors.torch.save_file(state, self.path(step))
        sync(self.path(step))
        return done

    def load(self, step, into):
        with safetensors.safe_open(self.path(step), "pt", backend="pread") as file:
            for name, tensor in into.items():
                tensor.copy_(file.get_tensor(name))


class Dcp(Contender):
    name = "DCP async_save"

    def save(self, step, state):
        return dcp.async_save(state, storage_writer=dcp.FileSystemWriter(self.path(step)), no_dist=True).result

    def load(self, step, into):
        dcp.load(into, storage_reader=dcp.FileSystemReader(self.path(step)), no_dist=True)


class Orbax(Contender):
    name = "Orbax"

    def __init__(self, place, state):
        import orbax.checkpoint

        self.place, self.checkpointer = place, orbax.checkpoint.StandardCheckpointer()

    def save(self, step, state):
        self.checkpointer.save(self.path(step), {name: tensor.numpy() for name, tensor in state.items()})
        return self.checkpointer.wait_until_finished

    def load(self, step, into):
        loaded = self.checkpointer.restore(self.path(step), {name: tensor.numpy() for name, tensor in into.items()})
        copy_into(into, {name: torch.as_tensor(array) for name, array in loaded.items()})


class Memcpy(Contender):
    name, limit = "limit: memcpy", True

    def __init__(self, place, state):
        self.place, self.copy = place, {name: tensor.clone() for name, tensor in state.items()}

    def save(self, step, state):
        copy_into(self.copy, state)
        return done


class RawWrite(Contender):
    name, limit = "limit: raw write", True
    _FILE = 16 << 20

    def __init__(self, place, state):
        self.place, self.files = place, -(-sum(tensor.nbytes for tensor in state.values()) // self._FILE)
        self.buffer = mmap.mmap(-1, self._FILE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            self.buffer.madvise(mmap.MADV_HUGEPAGE)
        self.buffer.write(os.urandom(self._FILE))

    def save(self, step, state):
        def write(number):
            descriptor = os.open(f"{self.path(step)}/{number}", os.O_WRONLY | os.O_CREAT | getattr(os, "O_DIRECT", 0))
            os.write(descriptor, self.buffer)
            os.fsync(descriptor)
            os.close(descriptor)

        os.mkdir(self.path(step))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(write, range(self.files)))
        sync(self.path(step))
        return done


class S3TorchConnector(Contender):
    name = "s3torchconnector"

    def __init__(self, place, state):
        from s3torchconnector import S3Checkpoint, S3ClientConfig

        config = S3ClientConfig(force_path_style=True)
        self.place = place
        self.client = S3Checkpoint("us-east-1", endpoint=os.environ["AWS_ENDPOINT_URL"], s3client_config=config)

    def save(self, step, state):
        with self.client.writer(self.path(step)) as file:
            torch.save(state, file)
        return done

    def load(self, step, into):
        with self.client.reader(self.path(step)) as file:
            copy_into(into, torch.load(file))


class DcpFsspec(Contender):
    name = "DCP, fsspec writer"

    def save(self, step, state):
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

        return dcp.async_save(
            state, storage_writer=FsspecWriter(self.path(step), sync_files=False), no_dist=True
        ).result

    def load(self, step, into):
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

        dcp.load(into, storage_reader=FsspecReader(self.path(step)), no_dist=True)
