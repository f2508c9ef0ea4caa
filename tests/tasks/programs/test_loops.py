"""The many ways in which people write a loop in plain torch."""

import os
import textwrap

import pytest

from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import BadInput, Diverged
from stepsafe.storage.job import Job
from stepsafe.tasks.training.branching import rewind
from tests.tasks.programs.conftest import OTHER_PYTHON

pytestmark = pytest.mark.e2e

PRELUDE = """
import collections, copy, itertools
from common import *

seed()
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
step, history = 0, []

def learn(batch):
    global step
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    history.append(loss.item())
    step += 1
    stepped(step)

def loader(count=12, workers=0, **options):
    return DataLoader(Points(count), 4, shuffle=True, num_workers=workers, **options)
"""


def script(body):
    return PRELUDE + textwrap.dedent(body) + "finish(model, history)\n"


LOOPS = {
    "next on a loader's iterator": """
        data = loader(workers=2)
        batches = iter(data)
        while step < 8:
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(data)
                batch = next(batches)
            learn(batch)
    """,
    "next on an iterator that the loop makes": """
        data, batches = loader(), None
        for _ in range(8):
            if batches is None or (batch := next(batches, None)) is None:
                batches = iter(data)
                batch = next(batches)
            learn(batch)
    """,
    "next on an endless generator": """
        def forever(data):
            for epoch in itertools.count():
                for batch in data:
                    yield {**batch, "x": batch["x"] * (1 + epoch) + torch.rand(1)}
        batches = forever(loader(8, workers=1, persistent_workers=True))
        for _ in range(8):
            learn(next(batches))
    """,
    "next on a class that holds an iterator": """
        class Endless:
            def __init__(self, data):
                self.data, self.batches = data, enumerate(data)
            def __next__(self):
                try:
                    return next(self.batches)[1]
                except StopIteration:
                    self.batches = enumerate(self.data)
                    return next(self)
        batches = Endless(loader())
        for _ in range(8):
            learn(next(batches))
    """,
    "itertools.cycle, which keeps its first pass": """
        for _, batch in zip(range(8), itertools.cycle(loader(16))):
            learn(batch)
    """,
    "two loaders, zipped before the loop": """
        first, second = loader(16, workers=1), loader(16)
        for epoch in range(2):
            pairs = enumerate(zip(first, second))
            for _, (a, b) in pairs:
                learn({"x": a["x"] + b["x"], "labels": a["labels"]})
    """,
    "batches from a generator with no loader": """
        data, dice = Points(16), np.random.default_rng(5)
        def batches():
            for chosen in np.array_split(dice.permutation(16), 4):
                yield torch.utils.data.default_collate([data[index] for index in chosen])
        for epoch in range(2):
            for batch in batches():
                learn(batch)
    """,
    "slices of a permutation": """
        x = torch.randn(16, 4)
        for epoch in range(2):
            for chosen in torch.randperm(16).split(4):
                part = x[chosen[0].item() // 2 :][:4]
                learn({"x": part, "labels": x[chosen].sum(1, keepdim=True)})
    """,
    "folds, each with its own model, and a while over epochs": """
        for fold in ("a", "b"):
            model, epoch = Net(), 0
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
            data = loader(8)
            while epoch < 2:
                epoch += 1
                history.append([fold, epoch, history[-1:] and history[-1]])
                for batch in data:
                    learn(batch)
            history.append(copy.deepcopy(model))
    """,
    "layers that thaw, and an optimizer that is replaced": """
        model.layers[0].requires_grad_(False)
        optimizer, data = torch.optim.Adam(model.layers[1:].parameters()), loader(8)
        for epoch in range(4):
            if epoch == 1:
                model.layers[0].requires_grad_(True)
                optimizer.add_param_group({"params": model.layers[0].parameters(), "lr": 0.1})
            if epoch == 2:
                optimizer = torch.optim.RMSprop(model.parameters())
            for batch in data:
                learn(batch)
    """,
    "a best state that begins as an alias": """
        best, lowest, recent = model.state_dict(), float("inf"), collections.deque(maxlen=3)
        for batch in loader(32):
            learn(batch)
            recent.append(history[-1])
            if step % 3 == 0:
                best, lowest = copy.deepcopy(model.state_dict()), min(recent)
        history += [best, lowest]
    """,
    "one nest after another, left by return and by break": """
        def warm_up(data):
            while True:
                for batch in data:
                    learn(batch)
                    if step == 4:
                        return model, history[-1]
        data = loader(workers=1, persistent_workers=True)
        same, last = warm_up(data)
        history += [same is model, last, torch.rand(1)]
        for epoch in range(9):
            for batch in data:
                learn(batch)
                if step == 8:
                    break
            if step == 8:
                break
    """,
    "a sampler that reshuffles its own list, and state in a closure": """
        class Buckets:
            def __init__(self):
                self.batches = [list(range(start, start + 4)) for start in range(0, 16, 4)]
            def __len__(self):
                return 4
            def __iter__(self):
                random.shuffle(self.batches)
                yield from self.batches
        def counter():
            count = 0
            def tick():
                nonlocal count
                count += 1
                return count
            return tick
        tick, data = counter(), DataLoader(Points(16), batch_sampler=Buckets(), num_workers=1)
        for epoch in range(2):
            for batch in data:
                learn({**batch, "x": batch["x"] / tick()})
    """,
    "persistent workers that each evaluation starts anew": """
        for batch in loader(32):
            learn(batch)
            if step % 3 == 0:
                held_out = loader(4, workers=1, persistent_workers=True)
                history += [each["x"] for each in held_out]
    """,
    "a data set with a count that hides in its workers": """
        class Counting(Points):
            reads = 0
            def __getitem__(self, index):
                self.reads += 1
                return {**super().__getitem__(index), "labels": torch.tensor([self.reads / 10])}
        for batch in DataLoader(Counting(32), 4, num_workers=1):
            learn(batch)
    """,
}
READ_AGAIN = ("itertools.cycle, which keeps its first pass", "a data set with a count that hides in its workers")


@pytest.mark.parametrize("name", LOOPS)
def test_it_resumes_exactly(lab, name):
    lab(script(LOOPS[name])).survives([4, 8], reads_again=name in READ_AGAIN)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_it_resumes_exactly_from_every_step(lab, name):
    lab(script(LOOPS[name])).survives(reads_again=name in READ_AGAIN)


def test_a_resume_reads_two_batches_again_and_no_more(lab):
    program = lab(
        script("""
        class Noted(Points):
            def __getitem__(self, index):
                with open("reads.txt", "a") as reads:
                    reads.write(".")
                return super().__getitem__(index)
        for batch in DataLoader(Noted(80), 4, shuffle=True):
            learn(batch)
        """)
    )
    assert program.killed(19) == 18
    (program.folder / "reads.txt").unlink()
    assert program.attempt() == program.bare()
    assert len((program.folder / "reads.txt").read_text()) == 4 * (2 + 2)


def test_a_program_with_no_seed_resumes_on_the_split_that_it_began_with(lab):
    program = lab(
        script("""
        part, _ = torch.utils.data.random_split(Points(64), [32, 32])
        with open("split.txt", "a") as split:
            print(part.indices, random.random(), np.random.rand(), file=split)
        for batch in DataLoader(part, 4, shuffle=True):
            learn(batch)
        """).replace("seed()\n", "")
    )
    program.killed(6, checkpoint={"every_steps": 3})
    program.attempt()
    first, second = (program.folder / "split.txt").read_text().splitlines()
    assert first == second
    assert program.steps == [4, 5, 6, 7, 8]


def test_two_optimizers_and_a_graph_that_outlives_the_inner_loop(lab):
    program = lab(
        script("""
        critic = nn.Linear(1, 1)
        critics = torch.optim.SGD(critic.parameters(), lr=0.1)
        for turn in range(4):
            fake = model.layers(torch.randn(4, 4))
            for _ in range(2):
                critics.zero_grad()
                critic(fake.detach()).mean().backward()
                critics.step()
            optimizer.zero_grad()
            critic(fake).square().mean().backward()
            optimizer.step()
            stepped(turn + 1)
        """)
    )
    assert program.killed(3) == 6
    assert program.attempt() == program.bare()
    assert program.status.step == 12


def test_a_loop_that_a_caught_exception_ends_is_passed_through(lab):
    program = lab(
        script("""
        try:
            for batch in loader(40):
                learn(batch)
                if step == 3:
                    raise TimeoutError
        except TimeoutError:
            history.append("caught")
        for batch in loader(16):
            learn(batch)
        """)
    )
    program.killed(6)
    assert program.attempt() == program.bare()


def test_frozen_weights_are_written_once_and_an_average_is_not_taken_for_frozen(lab):
    program = lab(
        script("""
        model.base = nn.Linear(512, 512).requires_grad_(False)
        model.average = nn.Linear(256, 256).requires_grad_(False)
        for batch in loader(32):
            learn(batch)
            model.average.weight.data.mul_(0.999)
        """)
    )
    program.killed(7, checkpoint={"every_steps": 1, "keep_last": None})
    checkpoints = CheckpointStore(program.url)
    tensors = [
        {each.name: each for each in checkpoints.manifest(entry).contents.tensors} for entry in checkpoints.history()
    ]
    files = {name: {each[f"model.{name}.weight"].pieces[0].file for each in tensors} for name in ("base", "average")}
    assert (len(tensors), len(files["base"]), len(files["average"])) == (7, 1, 7)
    assert program.attempt() == program.bare()


HIDDEN = """
    import ctypes
    c = ctypes.CDLL(None)
    c.srand(1)
    for batch in loader(32):
        learn({**batch, "x": batch["x"] * (c.rand() % 7)})
"""


def test_state_that_no_walk_sees_stops_the_resume_unless_the_user_allows_it(lab):
    program = lab(script(HIDDEN))
    assert program.killed(6, checkpoint={"every_steps": 3}) == 3
    with pytest.raises(Diverged, match=r"step 4 has other weights.*allow_inexact=true"):
        program.attempt()
    assert (program.status.state, program.status.step) == ("failed", 3)
    assert program.attempt(allow_inexact=True) != program.bare()
    assert program.status.state == "finished"
    assert "Resumed at step 3 inexactly: step 4 has other weights" in program.status.inexact[0]


def test_other_data_stops_the_resume(lab):
    program = lab(script("for batch in loader(int(open('size.txt').read())):\n    learn(batch)\n"))
    (program.folder / "size.txt").write_text("32")
    program.killed(5)
    (program.folder / "size.txt").write_text("36")
    with pytest.raises(Diverged, match=r"was over Points of 32 samples.*is now over Points of 36"):
        program.attempt()
    assert program.steps == []


def test_an_object_that_could_not_be_stored_stops_the_program_where_it_is_used(lab):
    program = lab(
        script("""
        import hashlib
        for batch in loader(16):
            if step == 0:
                unused, seen = hashlib.md5(), hashlib.sha1()
            seen.update(b"step")
            learn(batch)
        """)
    )
    program.killed(3)
    with pytest.raises(Diverged, match=r"train.py, line \d+, uses a _hashlib.HASH that was made inside the loop"):
        program.attempt()


def test_what_a_resume_would_lose_is_named_after_the_first_step(lab, caplog):
    program = lab(
        script("""
        import difflib
        class Drifting(Points):
            reads = 0
            def __getitem__(self, index):
                self.reads += 1
                return super().__getitem__(index)
        matcher = difflib.SequenceMatcher()
        for batch in DataLoader(Drifting(), 4, num_workers=1, persistent_workers=True):
            matcher.set_seq1(str(step))
            learn(batch)
        """)
    )
    program.killed(2, checkpoint={"every_steps": 100})
    assert "matcher is a SequenceMatcher of the library difflib, and has changed" in caplog.text
    assert "The data set's reads changes inside persistent loader workers" in caplog.text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("history.append(1)\n", "ended with no optimizer step that stepsafe could see, so nothing was protected"),
        ("list(map(learn, loader(40)))\n", "An optimizer steps outside any loop that stepsafe can see"),
        ("for batch in loader(40, 2, in_order=False):\n    learn(batch)\n", "in_order=False"),
        (
            "os.environ.update(RANK='0', WORLD_SIZE='4', LOCAL_WORLD_SIZE='2')\nfor b in loader(40):\n    learn(b)\n",
            "several machines",
        ),
    ],
)
def test_what_cannot_be_protected_is_refused_in_its_first_steps(lab, body, message):
    program = lab(script(body))
    with pytest.raises(BadInput, match=message):
        program.attempt()
    assert len(program.steps) <= 2


@pytest.mark.skipif(OTHER_PYTHON in os.environ, reason="an older torch has no FSDP on a CPU")
def test_sharded_weights_are_refused(lab):
    body = """
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        optimizer = torch.optim.Adam(fully_shard(model).parameters())
        for batch in loader():
            learn(batch)
    """
    with pytest.raises(BadInput, match="as under FSDP or DeepSpeed"):
        lab(script(body), ranks=2).attempt()


def test_three_ranks_sum_their_gradients_in_the_same_order_after_a_resume(lab):
    body = """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(torch.distributed.get_rank())
        for batch in loader(24):
            learn(batch)
    """
    lab(script(body), ranks=3).survives([2, 5])


def test_a_rank_that_joins_after_anothers_first_step_counts_the_same_steps(lab):
    body = """
        import glob, time
        torch.distributed.init_process_group("gloo")
        for batch in loader(16):
            is_late = torch.distributed.get_rank() == 1 and "STEPSAFE_KEEPER" in os.environ
            while is_late and not glob.glob("../runs/job/state-*/records/step-checksums.json"):
                time.sleep(0.01)
            learn(batch)
    """
    program = lab(script(body), ranks=2)
    assert program.attempt() == program.bare()
    recorded = sorted(key.partition(", ")[2] for key in Job(program.url).records.get("step-checksums"))
    assert recorded == [f"step {step}, rank {rank}" for step in range(1, 5) for rank in range(2)]


def test_compiled_code_with_a_loop_in_it_stays_one_graph(lab):
    body = """
        def through(layers, x):
            for layer in layers:
                x = layer(x)
            return x
        forward = torch.compile(through, backend="eager", fullgraph=True)
        for batch in loader(16):
            learn({"x": batch["x"], "labels": forward(model.layers, batch["x"]).detach()})
    """
    lab(script(body)).survives([3])


def test_weights_that_change_between_two_phases_are_not_taken_for_frozen(lab):
    body = """
        model.base = nn.Linear(512, 512).requires_grad_(False)
        def learn_nothing():
            return lambda: None.backward()
        for batch in loader():
            learn(batch)
        model.base.weight.mul_(2)
        for _ in range(1):
            learn_nothing()
        for batch in loader():
            learn(batch)
    """
    lab(script(body)).survives([5])


def test_a_save_that_overlaps_the_next_step_is_whole_or_void(lab, caplog):
    """Each copy is held back until the loop waits for it."""
    body = """
    def hold_copies(agent):
        asked, start, wait = threading.Semaphore(0), agent.Deferral.start, agent.wait
        agent.Deferral.start = lambda own, fill, then: start(own, lambda each: asked.acquire() and fill(each), then)
        agent.wait = lambda futures: (asked.release(), wait(futures))
    import sys, threading
    model.layers[3] = nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in loader(40):
        if step == 1 and "_stepsafe.overlap" in sys.modules:
            hold_copies(sys.modules["_stepsafe.overlap"])
        if step == 6:
            model.layers[3][0].weight.data.mul_(0.5)
        learn(batch)
    """
    program = lab(script(body))
    expected, every = program.bare(), {"checkpoint": {"every_steps": 1, "keep_last": None}}
    assert program.killed(9, **every) in (7, 8)
    assert CheckpointStore(program.url).steps()[:7] == [0, 1, 2, 3, 4, 5, 7]
    assert "layers.3.0.weight was written to while it was being copied" in caplog.text
    rewind(Job(program.url), 5)
    assert program.attempt(**every) == expected
    assert program.steps == [6, 7, 8, 9, 10]
