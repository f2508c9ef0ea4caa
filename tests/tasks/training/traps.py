"""Habits of real training loops that carry state where `state_dict` does not look. Any of them combine."""

import collections
import dataclasses
import enum
import random

import numpy as np
import torch
from torch import nn
from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver
from torch.nn.utils import prune


class Trap(nn.Module):
    """A layer of the model, with a say in how the loop is built and in each step."""

    def parameters_to_train(self):
        return list(self.parameters())

    def before_loop(self):
        pass

    def after_step(self, index, optimizer):
        pass


class RunningMean(Trap):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.3)  # which leaves `_version` as it was
        return x - self.mean


class Memory(Trap):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", None)
        self.recent = collections.deque(maxlen=2)

    def forward(self, x):
        self.rows = x.detach()[:1] if self.rows is None else torch.cat([self.rows, x.detach()[:1]])
        self.recent.append(x.detach().mean())
        return x + self.rows.mean(0) + sum(self.recent)


class Observed(Trap):
    def __init__(self):
        super().__init__()
        self.observer = MovingAveragePerChannelMinMaxObserver(ch_axis=1)

    def forward(self, x):
        return self.observer(x) - self.observer.min_val


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


@dataclasses.dataclass(slots=True)
class Statistics:
    total: float = 0.0
    phase: Phase = Phase.EARLY


class Helpers(Trap):
    """Keeps a second reference to its helper where no walk finds it, as a variable of the loop would be."""

    def __init__(self):
        super().__init__()
        statistics = self.statistics = Statistics()
        self.read = lambda: statistics.total * statistics.phase.value
        self.later = self.same = None
        self.counts = np.zeros(2)

    def forward(self, x):
        return x + self.read() + self.counts.sum() / 10 + (self.same["made"].total if self.same else 0)

    def after_step(self, index, optimizer):
        self.statistics.total += 0.1
        self.counts[index % 2] += 1
        if index == 1:
            self.statistics.phase, self.later = Phase.LATE, Statistics()
            self.same = {"made": self.later}
        if self.later:
            self.later.total -= 0.2


class Noise(Trap):
    def __init__(self):
        super().__init__()
        self.generators = [torch.Generator().manual_seed(1), random.Random(2)]

    def forward(self, x):
        if not hasattr(self, "late"):
            self.late = np.random.default_rng(3)
        return x + torch.rand(4, generator=self.generators[0]) * self.generators[1].random() * self.late.random()


class Mode(Trap):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.norm(x))

    def before_loop(self):
        self.norm.train()
        self.dropout.eval()

    def after_step(self, index, optimizer):
        self.dropout.p *= 0.8
        if index == 1:
            self.norm.eval()
            self.dropout.train()


class Thawed(Trap):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4).requires_grad_(False)

    def parameters_to_train(self):
        return []

    def forward(self, x):
        return self.layer(x)

    def after_step(self, index, optimizer):
        if index == 2:
            optimizer.add_param_group({"params": self.layer.requires_grad_().parameters(), "lr": 0.003})


class Lazy(Trap):
    def __init__(self):
        super().__init__()
        self.layer, self.active = nn.LazyLinear(4), False

    def forward(self, x):
        return self.layer(x) if self.active else x

    def after_step(self, index, optimizer):
        self.active = index >= 2


class Growing(Trap):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential()

    def forward(self, x):
        return self.layers(x)

    def after_step(self, index, optimizer):
        if index in (1, 4):
            self.layers.append(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.3)))
            optimizer.add_param_group({"params": self.layers[-1].parameters()})


class Pruned(Trap):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x)

    def after_step(self, index, optimizer):
        if index == 2:
            prune.l1_unstructured(self.layer, "weight", 0.5)


class Master(Trap):
    """Its weight is trained through a float32 copy that only the optimizer holds."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4).bfloat16())
        master = self.weight.detach().float().requires_grad_()
        self.master = lambda: master

    def parameters_to_train(self):
        return [self.master()]

    def forward(self, x):
        return x * self.weight + self.master()

    def after_step(self, index, optimizer):
        self.weight.data.copy_(self.master().detach())


class OnTheOptimizer(Trap):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.bias

    def after_step(self, index, optimizer):
        slow = vars(optimizer).setdefault("slow", {}).setdefault(id(self.bias), self.bias.detach().clone())
        self.bias.data.copy_(slow.lerp_(self.bias.detach(), 0.5))


class Unusual(Trap):
    def __init__(self):
        super().__init__()
        self.register_buffer("sparse", torch.eye(4).to_sparse())
        self.register_buffer("compressed", torch.eye(4).to_sparse_csr())
        self.register_buffer("quantized", torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8))
        self.channels = None

    def forward(self, x):
        channels = 0 if self.channels is None else self.channels.dequantize()
        return x @ (self.sparse.to_dense() + self.compressed.to_dense()) / 4 + self.quantized.dequantize() + channels

    def after_step(self, index, optimizer):
        self.sparse = self.sparse + torch.rand(4, 4).round().to_sparse()
        self.compressed = torch.rand(4, 4).round().to_sparse_csr()
        self.quantized = torch.quantize_per_tensor(torch.rand(4), 0.01 * (index + 1), index, torch.qint8)
        self.channels = torch.quantize_per_channel(torch.rand(4), torch.rand(4), torch.arange(4), 0, torch.quint8)


TRAPS = Trap.__subclasses__()


def train(run, traps, total=8, update_every=1, clear_every=1, tensor_rate=False, data=None, after_backward=None):
    """Clears the gradients at the start of a step. Returns the model."""
    layers = [trap() for trap in traps]
    model, rate = nn.Sequential(*layers, nn.Linear(4, 1)), torch.tensor(0.01)
    trained = [*model[-1].parameters(), *(weight for layer in layers for weight in layer.parameters_to_train())]
    optimizer = torch.optim.Adam(trained, rate if tensor_rate else 0.01)
    group = optimizer.param_groups[0]
    run.track(model=model, optimizer=optimizer)
    optimizer.zero_grad()
    for layer in layers:
        layer.before_loop()
    for step in run.steps(total, data):
        if step.index % clear_every == 0:
            optimizer.zero_grad(set_to_none=clear_every % 2)
        rate.fill_(0.01 / (1 + step.index))
        group["eps"] *= 2
        loss = model(torch.randn(5, 4) if data is None else step.batches[0]).square().mean()
        loss.backward()
        if after_backward:
            after_backward(step)
        if step.every(update_every):
            optimizer.step()
        for layer in layers:
            layer.after_step(step.index, optimizer)
        run.log(loss=loss)
    return model
