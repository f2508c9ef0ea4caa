"""JAX state in the store, in a Run, and out of Flax's own checkpoints."""

import collections
import os
import re
import signal

import ml_dtypes
import numpy as np
import pytest

import stepsafe
from stepsafe import BadInput, Holder, Run
from stepsafe.storage import CheckpointStore
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.inputs.user_code import load_function
from stepsafe.tasks.progress import listening
from stepsafe.tasks.transfer.importing import import_checkpoint
from tests.support.command import ROOT, invoke
from tests.support.processes import start

EXAMPLE = ROOT / "examples/train-flax.py"
pytestmark = pytest.mark.e2e


def on_devices(count, function, *arguments):
    """JAX's threads do not survive a fork, so it never starts in the process that runs the tests."""
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(count))
    import jax

    jax.config.update("jax_num_cpu_devices", count)
    assert jax.local_device_count() == count
    return function(*arguments)


def bits(tree):
    import jax

    def describe(leaf):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
        return type(leaf), str(jax.typeof(leaf)), np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return jax.tree.structure(tree), [describe(leaf) for leaf in jax.tree.leaves(tree)]


def round_trips(url):
    import jax
    import jax.numpy as jnp
    import optax
    from flax import jax_utils, nnx
    from flax.training.train_state import TrainState

    optimizer = optax.chain(optax.clip(1.0), optax.adamw(0.1))

    def build(seed):
        params = {"dense": {"kernel": jax.random.normal(jax.random.key(seed), (2, 3), jnp.bfloat16)}}
        return {
            "train": TrainState.create(apply_fn=None, params=params, tx=optimizer),
            "optax": optimizer.init(params),
            "keys": [jax.random.key(seed, impl="rbg"), jax.random.PRNGKey(seed)],
            "nnx": nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))),
        }

    saved = build(1)
    saved["train"] = jax.jit(lambda state: state.apply_gradients(grads=state.params))(saved["train"])
    store = CheckpointStore(url)
    with store.writer() as writer:
        writer.save(1, saved)
    assert bits(store.load(into=build(2)).state) == bits(saved) != bits(build(2))
    plain = store.load().state["train"]["params"]["dense"]["kernel"]
    assert (type(plain), plain.dtype) == (np.ndarray, ml_dtypes.bfloat16)

    for_pmap = Holder(jax_utils.replicate(saved["train"]), replicated=True)
    assert for_pmap.state_dict()["params"]["dense"]["kernel"].shape == (2, 3)
    fresh = Holder(jax_utils.replicate(build(2)["train"]), replicated=True)
    fresh.load_state_dict(for_pmap.state_dict())
    assert bits(fresh.value.params) == bits(for_pmap.value.params)
    assert jax.pmap(lambda state: state.step + 1)(fresh.value).tolist() == [2, 2]
    with pytest.raises(BadInput, match="not the same on every device"):
        Holder({"key": jax.random.split(jax.random.key(0))}, replicated=True).state_dict()

    with pytest.raises(BadInput, match=r"Missing from the checkpoint: b\n.*checkpoint: c\n.*a \(was \[1\], is \[2\]"):
        Holder({"a": jnp.ones(2), "b": 0}).load_state_dict({"a": np.ones(1), "c": 0})


def test_pytrees_keys_and_bf16_round_trip(tmp_path):
    start(on_devices, 2, round_trips, tmp_path).result()
    assert invoke("export", tmp_path, tmp_path / "params.safetensors").returncode == 0


def run_example(url, kill_at=None):
    def after_step(progress):
        if progress.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    with listening(after_step), Run(url, every_steps=1, device="cpu") as run:
        load_function(f"{EXAMPLE}:train")(run, total_steps=4)


def outcome(url):
    store = CheckpointStore(url)
    return {path: np.asarray(value).tolist() for path, value in leaves(store.load().state)}, store.log()


@pytest.mark.parametrize(
    ("devices", "kills"), [(1, [1, 2, 3, 4]), (2, [4]), pytest.param(2, [1, 2, 3, 4], marks=pytest.mark.slow)], ids=str
)
def test_the_flax_example_is_exact_after_kills(devices, kills, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    start(on_devices, devices, run_example, tmp_path / "unbroken").result()
    for step in kills:
        assert start(on_devices, devices, run_example, tmp_path / "killed", step).wait() == -signal.SIGKILL
    assert CheckpointStore(tmp_path / "killed").steps()[-1] >= 2
    start(on_devices, devices, run_example, tmp_path / "killed").result()
    state, log = outcome(tmp_path / "killed")
    assert (state, log) == outcome(tmp_path / "unbroken")
    assert (len(log), state["state", "epoch"], np.shape(state["state", "ema", "Dense_0", "kernel"])) == (4, 1, (2, 64))


def continue_flax_runs(folder):
    import jax
    import orbax.checkpoint as ocp
    from flax import serialization

    initial_state, train_step = (load_function(f"{EXAMPLE}:{name}") for name in ("initial_state", "train_step"))
    points = np.random.default_rng(0).normal(size=(6, 8, 2)).astype(np.float32)
    state, losses = initial_state(0, 0.01), []
    fresh = jax.tree.map(lambda leaf: leaf, state)
    for step in range(6):
        if step == 3:
            tree = {"params": state.params, "ema_params1": state.ema, "opt_state": state.opt_state, "step": 3}
            tree |= {"epoch": 0, "dropout_rng": jax.random.key_data(state.dropout_key)}
            final_ema = state.ema
        state, loss = train_step(state, points[step], 0)
        losses.append(float(loss))
    for name in ("msgpack", "without-ema"):
        (folder / name).mkdir()
    (folder / "msgpack/checkpoint_3").write_bytes(serialization.to_bytes(tree))
    ocp.PyTreeCheckpointer().save(folder / "orbax/checkpoint_3", tree)
    del tree["ema_params1"]
    (folder / "without-ema/checkpoint_3").write_bytes(serialization.to_bytes(tree))

    for name in ("msgpack", "orbax", "without-ema"):
        import_checkpoint(str(folder / name), folder / f"{name}-job")
        mapping = {"": "state", "dropout_rng": "state.dropout_key"}
        mapping |= {} if name == "without-ema" else {"ema_params1": "state.ema"}
        with Run(folder / f"{name}-job", mapping=mapping) as run:
            held = Holder(fresh)
            run.track(state=held)
            assert bits(held.value.ema) == bits(held.value.params if name == "without-ema" else final_ema)
            for step in run.steps(6):
                held.value, loss = train_step(held.value, points[step.index], 0)
                run.log(loss=loss)
        assert [row["loss"] for row in CheckpointStore(run.url).log()] == losses[3:]

    import_checkpoint(str(folder / "msgpack"), folder / "unmapped")
    with pytest.raises(BadInput, match=r"not in the import: state\.dropout_key\n"):  # noqa: SIM117
        with Run(folder / "unmapped", mapping={"": "state"}) as run:
            run.track(state=Holder(fresh))


def run_the_docs(url):
    import flax.linen as nn
    import jax
    import optax
    from flax.training.train_state import TrainState

    model, points = nn.Dense(1), np.ones((100, 2), np.float32)
    params = model.init(jax.random.key(0), points)

    @jax.jit
    def train_step(state, batch):
        loss, gradients = jax.value_and_grad(lambda params: (model.apply(params, batch) ** 2).mean())(state.params)
        return state.apply_gradients(grads=gradients), loss

    code = re.search(r"```python\n(state = .*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)[1]
    given = {"model": model, "params": params, "points": points, "train_step": train_step, "TrainState": TrainState}
    with pytest.raises(stepsafe.Paused), Run(url, max_steps=3) as run:
        exec(code, {"stepsafe": stepsafe, "optax": optax, "np": np, "run": run, **given})


def test_the_snippet_in_the_docs(tmp_path):
    start(on_devices, 1, run_the_docs, tmp_path).result()
    assert CheckpointStore(tmp_path).load().state["state"]["step"] == 3


def test_a_flax_run_goes_on_with_the_same_losses(tmp_path):
    start(on_devices, 1, continue_flax_runs, tmp_path).result()


def load_a_counter(url):
    with CheckpointStore(url).writer() as writer:
        writer.save(1, {"milestones": collections.Counter([1, 3])})
    return CheckpointStore(url).load(into={"milestones": {1: None, 3: None}}).state["milestones"]


def test_with_jax_imported_a_counter_is_loaded_as_it_was_saved(tmp_path):
    """MultiStepLR keeps its milestones in one, and twice the count would lower the rate twice."""
    assert start(on_devices, 1, load_a_counter, tmp_path).result() == {1: 1, 3: 1}
