"""Any state comes back exactly, or is refused by name."""

import collections
import random
import sys
import uuid

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from stepsafe import BadInput
from stepsafe.storage import CheckpointStore
from stepsafe.storage.tensors.tree import TORCH_DTYPES, LocalShards
from tests.storage.helpers import assert_same, paths_of

Point = collections.namedtuple("Point", "x y")
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support")


def saved(state):
    store = CheckpointStore(f"memory://{uuid.uuid4().hex}")
    with store.writer() as writer:
        writer.save(0, state)
    return store


def round_trip(state):
    return saved(state).load().state


@st.composite
def tensors(draw, dtype=None):
    dtype = dtype or draw(st.sampled_from(list(TORCH_DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    raw = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 2 if dtype is torch.bool else 256, 1024, np.uint8)
    tensor = torch.from_numpy(raw).view(dtype)[: int(np.prod(shape))].view(shape)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


scalars = st.none() | st.booleans() | st.integers() | st.integers(min_value=10**30) | st.text() | st.binary()
keys = st.recursive(scalars | st.sampled_from(["$float", "tensor", ""]), st.tuples, max_leaves=2)
numpy_dtypes = np_st.scalar_dtypes() | np_st.byte_string_dtypes() | np_st.unicode_string_dtypes()
arrays = np_st.arrays(numpy_dtypes, np_st.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    tensors(),
    arrays,
    arrays.map(np.transpose),
    numpy_dtypes.flatmap(np_st.from_dtype),
    numpy_dtypes,
    st.sampled_from([torch.bfloat16, torch.qint8, torch.Size([2, 3]), torch.device("cuda:1"), "nan", bytes(5000)]),
    st.sets(keys),
    st.frozensets(keys),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(collections.deque),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(st.text(), inner, max_size=3).map(collections.OrderedDict),
        st.builds(Point, inner, inner),
    ),
    max_leaves=10,
)


@pytest.mark.sweep
@settings(max_examples=300)
@given(trees)
def test_any_tree_round_trips(state):
    assert_same(round_trip(state), state)


@pytest.mark.parametrize("dtype", TORCH_DTYPES.values(), ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_every_dtype_round_trips_with_its_strides_in_a_valid_file(dtype, data):
    tensor = data.draw(tensors(dtype))
    store = saved(tensor)
    loaded = store.load().state
    assert_same(loaded, tensor)
    assert loaded.stride() == tensor.stride() or not tensor.numel()
    for path in paths_of(store, 0)[1]:
        assert len(safetensors.torch.load(store.job.files.read(path))) == 1


def test_shared_memory_is_stored_once_and_shared_again():
    whole = torch.arange(10_000.0).view(100, 100)
    state = {
        "row": whole[3],
        "whole": whole,
        "tied": whole.detach(),
        "turned": whole.t(),
        "bytes": whole.view(torch.uint8),
    }
    store = saved(state)
    loaded = store.load().state
    assert_same(loaded, state)
    assert sum(file.size for file in store.manifest(store.history()[0]).contents.files.values()) < whole.nbytes + 1000
    loaded["whole"][3, 5] = -1
    assert loaded["row"][5] == loaded["tied"][3, 5] == loaded["turned"][5, 3] == -1


def test_overlapping_windows_that_no_tensor_covers_are_shared_again():
    whole = torch.arange(100.0)
    state = [whole[3:20], whole[10:50:3], whole[15].expand(4, 4), torch.ones(3).expand(1000, 3)]
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert [tensor.stride() for tensor in loaded] == [tensor.stride() for tensor in state]
    loaded[0].zero_()
    assert loaded[1][0] == loaded[2][3, 3] == 0


def test_lazy_conjugate_and_negative_views_keep_their_values():
    values = torch.tensor([1 + 2j, 3 - 4j])
    loaded = round_trip([values, values.conj(), values.conj().imag])
    assert [each.tolist() for each in loaded] == [[1 + 2j, 3 - 4j], [1 - 2j, 3 + 4j], [-2, 4]]


def test_generators_give_the_same_next_draws():
    modern = np.random.default_rng(1)
    loaded = round_trip([random.getstate(), np.random.get_state(), modern.bit_generator.state, torch.get_rng_state()])
    expected = random.random(), np.random.rand(), modern.random(), torch.rand(1)
    random.setstate(loaded[0])
    np.random.set_state(loaded[1])
    modern.bit_generator.state = loaded[2]
    torch.set_rng_state(loaded[3])
    assert (random.random(), np.random.rand(), modern.random(), torch.rand(1)) == expected


def test_what_torchs_own_state_dicts_hold():
    model = torch.nn.BatchNorm1d(2)
    schedule = torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD(model.parameters()), [3, 3, 9])
    state = [model.state_dict(), schedule.state_dict(), collections.defaultdict(list, a=[1]), 10**5000]
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert loaded[0]._metadata == state[0]._metadata
    assert loaded[2].default_factory is list


def test_a_named_tuple_whose_class_is_not_loaded_imports_nothing():
    foreign = collections.namedtuple("Foreign", "a b", module="antigravity")
    loaded = round_trip(foreign(1, 2))
    assert (loaded, loaded.b, type(loaded).__name__) == ((1, 2), 2, "Foreign")
    assert "antigravity" not in sys.modules


def test_shards_load_as_one_tensor():
    whole = torch.randn(5, 4)
    parts = LocalShards((5, 4), whole.dtype, [((0, 0), whole[:3].clone()), ((3, 0), whole[3:].clone())])
    assert_same(round_trip(parts), whole)


def cycle():
    looped = []
    looped.append(looped)
    return looped


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (object(), "is a builtins.object"),
        (torch.nn.Linear(1, 1), "is a torch.nn.modules.linear.Linear"),
        (torch.eye(2).to_sparse(), "is a sparse"),
        (torch.empty(2, device="meta"), "is a meta tensor"),
        (np.array([None]), "has the NumPy dtype object"),
        (cycle(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_with_its_path_and_the_writer_goes_on(memory_url, value, problem):
    store = CheckpointStore(memory_url)
    with store.writer() as writer:
        with pytest.raises(BadInput, match=f"optimizer.groups.1.*{problem}"):
            writer.save(1, {"optimizer": {"groups": [0, value]}})
        writer.save(2, "fine")
    assert store.steps() == [2]


def test_loading_into_fills_the_given_tensors():
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    trained, fresh = build(), build()
    checkpoint = saved({"model": trained.state_dict(), "epoch": 2}).load(into={"model": dict(fresh.named_parameters())})
    assert_same(fresh.state_dict(), trained.state_dict())
    assert checkpoint.state["model"]["1.bias"] is fresh[1].bias
    assert checkpoint.state["epoch"] == 2


def test_a_state_that_does_not_fit_is_left_unchanged():
    into = {"fits": torch.zeros(2), "wider": torch.zeros(3), "new": torch.zeros(1)}
    with pytest.raises(BadInput, match=r"wider is torch.float32 \[3\], stored as torch.float32 \[2\]\n  new is not in"):
        saved({"fits": torch.ones(2), "wider": torch.ones(2)}).load(into=into)
    assert not into["fits"].any()


def test_only_and_outline_read_less():
    store = saved({"model": torch.ones(2), "optimizer": torch.ones(3), "epoch": 1})
    assert list(store.load(only=["model"]).state) == ["model"]
    outline = store.outline(store.history()[0]).state
    assert (outline["optimizer"].is_meta, outline["optimizer"].shape, outline["epoch"]) == (True, (3,), 1)
