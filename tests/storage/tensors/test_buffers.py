"""Pinning host memory for CUDA, and timing the copies into it."""

import pytest
import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.tensors.buffers import Buffer, tensor_in

pytestmark = pytest.mark.gpu


def test_a_refusal_to_pin_does_not_fail_the_next_kernel_and_is_not_repeated(monkeypatch, caplog):
    monkeypatch.setattr(Buffer, "_may_pin", True)
    buffer, cuda = Buffer(), torch.cuda.cudart()
    address = tensor_in(buffer.bytes, "uint8", 0, 1).data_ptr()
    assert int(cuda.cudaHostRegister(address, 4096, 1)) == 0  # so that a second registration is refused
    buffer.pin()
    buffer.pin()
    assert torch.ones(2, device="cuda").sum().item() == 2
    assert caplog.text.count("refused to pin") == 1
    cuda.cudaHostUnregister(address)


def test_a_buffer_that_is_dropped_is_unpinned():
    torch.cuda.init()
    buffer = Buffer()
    buffer.pin()
    window = tensor_in(buffer.bytes, "uint8", 0, 1)
    assert window.is_pinned()
    del buffer
    assert not window.is_pinned()


def test_the_time_that_the_device_waits_for_a_copy_is_counted(url):
    state = {"weights": torch.ones(1 << 26, device="cuda")}
    with CheckpointStore(url).writer() as writer:
        writer.prepare(state)
        writer.save(1, state).result()
        assert 0 < writer.stats.last_stall_seconds < writer.stats.last_durable_seconds
