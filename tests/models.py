"""Small networks and helpers that the tests share."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.graph.inputs import tensors_in
from bitwright.runtime.prepared import runtime_of

# Rounding to 8 bits changes an output by more than this share. Folding and reordered sums change it by far less.
NOISE = 1e-3


class Net(nn.Module):
    """A model from a function and the modules that it uses: Net(lambda m, x: m.conv(x), conv=...)."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(inputs=8, outputs=8, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})


def unit(inputs=8, outputs=8, activation=nn.ReLU, **options):
    return nn.Sequential(conv(inputs, outputs, bias=False, **options), nn.BatchNorm2d(outputs), activation())


class Block(nn.Module):
    def __init__(self, inputs=8, outputs=8, stride=1):
        super().__init__()
        self.first, self.second = unit(inputs, outputs, stride=stride), unit(outputs, outputs, nn.Identity)
        self.shortcut = nn.Identity() if stride == 1 else unit(inputs, outputs, nn.Identity, stride=stride)

    def forward(self, x):
        y = self.second(self.first(x))
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


class TinyResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = unit(3), nn.MaxPool2d(3, 2, 1)
        self.blocks = nn.Sequential(Block(), Block(8, 16, 2))
        self.fc = nn.Linear(16, 5)
        randomize_norms(self)

    def forward(self, x):
        return self.fc(F.adaptive_avg_pool2d(self.blocks(self.pool(self.stem(x))), 1).flatten(1))


def norms_of(model):
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


@torch.no_grad()
def randomize_norms(model):
    for norm in norms_of(model):
        for tensor, low, high in [
            (norm.weight, 0.5, 1.5),
            (norm.bias, -0.3, 0.3),
            (norm.running_mean, -0.2, 0.2),
            (norm.running_var, 0.2, 1.0),
        ]:
            if tensor is not None:
                tensor.uniform_(low, high)
    return model


@torch.no_grad()
def settle_norms(model, *inputs):
    """Random affine terms, and statistics that fit the data, so that activations keep their scale with depth."""
    randomize_norms(model.eval())
    for norm in norms_of(model):
        norm.train().momentum = 1.0
    model(*inputs)
    for norm in norms_of(model):
        norm.eval().momentum = 0.1
        norm.running_var += 0.2 * norm.running_var.mean()  # a nearly constant channel would magnify rounding errors
    return model


def images(count=4, size=16, device="cpu"):
    return torch.randn(count, 3, size, size).to(device)


def photos(count, size=16):
    """Neighbouring pixels are alike, as in real images."""
    return F.interpolate(torch.randn(count, 3, 3, 3), size, mode="bilinear") + 0.05 * images(count, size)


def calibrated(model, x, **options):
    """A prepared and calibrated copy."""
    model = bw.prepare(copy.deepcopy(model), x, **options)
    bw.calibrate(model, [x])
    return model


def ranges(model):
    return runtime_of(model).observers.min_max.clone()


def loss_of(outputs):
    """Weighs each element differently, so that a gradient in the wrong place shows."""
    floats = [y.float() for y in tensors_in(outputs) if y.is_floating_point()]
    return sum((y * torch.arange(y.numel(), device=y.device).reshape(y.shape).sin()).mean() for y in floats)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def relative_error(got, expected):
    return float(
        (got.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm().clamp(min=1e-30)
    )


def assert_same_gradients(got, expected, tolerance=1e-4):
    got, expected = gradients(got), gradients(expected)
    assert {name for name, grad in got.items() if grad is None} == {
        name for name, grad in expected.items() if grad is None
    }
    assert any(grad is not None and grad.any() for grad in expected.values())
    errors = {name: relative_error(got[name], grad) for name, grad in expected.items() if grad is not None}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}


def assert_same_state(got, expected):
    assert got.keys() == expected.keys()
    assert not [key for key in got if not torch.equal(got[key].cpu(), expected[key].cpu())]
