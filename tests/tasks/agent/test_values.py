"""Checksums of live tensors, and the limits of the walk."""

import logging

import pytest
import torch

from stepsafe.tasks.agent.tensors import checksum, weighted_sums
from stepsafe.tasks.agent.values import DEEPEST, Catalogue, Decoder, Encoder, OutOfReach


@pytest.mark.parametrize("of", [checksum, weighted_sums])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
def test_a_checksum_tells_orders_apart_and_leaves_the_tensor_resizable(of, dtype):
    tensor = torch.eye(3).to(dtype)
    assert of(tensor) == of(tensor.clone()) != of(tensor.flip(0))
    tensor.resize_(100)


def test_too_deep_a_value_is_out_of_reach():
    nested = []
    for _ in range(DEEPEST + 1):
        nested = [nested]
    with pytest.raises(OutOfReach, match="nested"):
        Encoder(Catalogue()).encode(nested, "nested")


def test_a_checkpoint_cannot_have_an_object_of_a_library_made():
    with pytest.raises(OutOfReach, match="cannot be made again"):
        Decoder(Catalogue()).decode({"new": "x", "class": f"logging:{logging.FileHandler.__name__}", "fields": {}})
