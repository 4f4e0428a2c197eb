"""Run the same loop on a model that replays and on one that does not, and compare all that it can see."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from bitwright.errors import BitwrightWarning
from bitwright.runtime.prepared import runtime_of
from tests.models import Net, calibrated, conv, gradients, images, loss_of, randomize_norms, ranges, unit


def small(dropout=0.0):
    def forward(m, x):
        y = m.a(x)
        return m.c(m.drop(F.relu(m.b(y) + y)))

    return randomize_norms(
        Net(forward, a=unit(3), b=unit(activation=nn.SiLU), drop=nn.Dropout(dropout), c=conv(8, 4, 1))
    )


def replays(model):
    replayer = runtime_of(model).replayer
    return 0 if replayer is None else replayer.replays


class Loop:
    """A model with its optimizer. `seen` gathers the tensors themselves, so that a later overwrite shows."""

    def __init__(self, model, device):
        self.model, self.device, self.seen = model.train(), device, []
        self.optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.1)

    def images(self, count=4, size=8):
        return images(count, size, self.device)

    def forward(self, *shape):
        self.seen.append(y := self.model(self.images(*shape)))
        return y

    def update(self):
        self.seen += [gradients(self.model), ranges(self.model), [x.clone() for x in self.model.buffers()]]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, count, *shape):
        for _ in range(count):
            loss_of(self.forward(*shape)).backward()
            self.update()


def compare(scenario, device, build=small, warns=None, **options):
    """Return the replaying model, after `scenario(loop)` gave the same on both, with one warning if it `warns`."""
    loops = []
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        model = calibrated(build().to(device), images(4, 8, device), cuda_graphs=cuda_graphs, **options)
        loops.append(loop := Loop(model, device))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", BitwrightWarning)
            scenario(loop)
    said = [str(each.message) for each in caught if each.category is BitwrightWarning]
    assert len(said) == (warns is not None), said
    assert warns is None or warns in said[0], said
    torch.testing.assert_close(loops[1].seen, loops[0].seen, rtol=0, atol=0)
    return loops[1].model
