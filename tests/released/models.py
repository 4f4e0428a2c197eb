"""The classes that the stored pickles name. Like a user's own code, they must stay here and must not change."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import bitwright as bw

PREPROCESS = bw.nnie.Preprocess((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))


def unit(inputs, outputs, activation):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), activation)


class EveryRewrite(nn.Module):
    """Has each op that a target rewrites, since a pickled plan names those functions."""

    def __init__(self):
        super().__init__()
        self.stem, self.body = unit(3, 4, nn.ReLU6()), unit(4, 4, nn.SiLU())
        self.branch, self.gate = unit(4, 4, nn.LeakyReLU(0.1)), nn.Conv2d(4, 4, 1)
        self.mix, self.dropout, self.fc = unit(8, 4, nn.Hardswish()), nn.Dropout(0.25), nn.Linear(4, 5)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        x = F.relu(self.body(x) + x)
        y = F.interpolate(F.lp_pool2d(self.branch(x), 2, 2), scale_factor=2, mode="bilinear")
        y = y * F.hardsigmoid(self.gate(y.mean((2, 3), keepdim=True)))
        x = F.avg_pool2d(self.mix(torch.cat([x, y], 1)), 3, 1, 1, count_include_pad=False)
        return self.fc(self.dropout(F.adaptive_avg_pool2d(x, 1).flatten(1)))


class NormAndReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def plain():
    return nn.Sequential(*unit(3, 4, nn.ReLU()), nn.Conv2d(4, 2, 1))


def pool_first():
    """No convolution reads the image, so unequal deviations need a layer of their own."""
    return nn.Sequential(nn.AvgPool2d(2), *plain())


def frozen_norms():
    """The release rounded inside these, and they now fold."""
    return nn.Sequential(nn.Conv2d(3, 4, 3), FrozenBatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1), FrozenBatchNorm2d(2))


class OtherLayers(nn.Module):
    """Has the ops whose layers, ranges or output names depend on how they are lowered."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Conv2d(3, 4, 1), nn.Conv2d(8, 4, 1, groups=2), nn.BatchNorm2d(8)
        self.fc, self.frozen = nn.Linear(4, 3), nn.Sequential(nn.Conv2d(4, 4, 1), FrozenBatchNorm2d(4))

    def forward(self, x):
        x = self.a(x)
        x = torch.cat([x.relu(), x], 1)
        y = x.view(-1, 2, 4, 8, 8).transpose(1, 2).reshape(-1, 8, 8, 8)
        x = self.b(self.norm(x) - y)
        gate, up = x.mean((2, 3), keepdim=True), F.interpolate(x, scale_factor=2, mode="bilinear")
        return F.relu6(x), x * gate, up, x[:, :2, ::2], 2 * x, self.fc(gate.flatten(1)).sigmoid(), self.frozen(x)


# The model, and the arguments of `prepare`.
CASES = {
    "nnie": (EveryRewrite, {"preprocess": PREPROCESS, "overrides": {"gate": bw.NNIE(16)}}),
    "nnie_frozen": (pool_first, {"preprocess": PREPROCESS, "fuse": False}),
    "int8": (EveryRewrite, {"target": bw.Int8("group"), "batchnorm": "live", "overrides": {"gate": None}}),
    "int8_learned": (plain, {"target": bw.Int8(reduce_range=True), "ranges": "learned"}),
}


def training_step(model, x):
    """Return the output and the first weight's gradient."""
    torch.manual_seed(0)
    model.train().zero_grad()
    y = model(x)
    y.square().sum().backward()
    return y.detach(), next(model.parameters()).grad.clone()


class _Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, 8, 2, padding="valid"), nn.SiLU()
        self.scores, self.boxes, self.gate = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 3), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        x = self.act(self.stem(x))
        return self.scores(x).softmax(1), self.boxes(x).flatten(1), nn.functional.hardsigmoid(self.gate(x))


def imported():
    """What `imported.onnx` was made from."""
    torch.manual_seed(0)
    return _Heads().eval()


class Transformer(nn.Module):
    """Has each part of a transformer that int8 now treats in another way."""

    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        self.weight, self.bias, self.fc = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4)), nn.Linear(4, 3)

    def forward(self, ids):
        x = self.layer(self.words(ids)).flatten(0, 1)
        return self.fc(x + torch.addmm(self.bias, x, self.weight)).softmax(-1)
