"""What a generated network's source imports: layers that torch lacks, and repeatable weights and inputs."""

import zlib

import torch
import torch.nn.functional as F
from torch import nn


class FrozenNorm(nn.Module):
    """Written as torchvision's FrozenBatchNorm2d is, or with `functional` as one call."""

    def __init__(self, channels, functional=False):
        super().__init__()
        self.functional = functional
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        if self.functional:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)
        scale = self.weight.reshape(1, -1, 1, 1) * (self.running_var.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
        return x * scale + (self.bias.reshape(1, -1, 1, 1) - self.running_mean.reshape(1, -1, 1, 1) * scale)


def _generator(*key):
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


@torch.no_grad()
def initialized(model, seed):
    """Keep activations near their scale. A tensor's values follow from its name, so shrinking leaves them alone."""
    for name, x in model.state_dict().items():
        generator = _generator(seed, name)
        if name.endswith("weight") and x.dim() > 1:
            x.normal_(0, 1.3 * x[0].numel() ** -0.5, generator=generator)
        elif name.endswith(("bias", "running_mean")):
            x.normal_(0, 0.3, generator=generator)
        elif x.is_floating_point():
            x.uniform_(0.5, 1.5, generator=generator)
            if name.endswith("weight"):
                x[2::3] *= -1  # a negative scale turns a maximum into a minimum
    return model.eval()


def random_inputs(shapes, seed):
    """Large enough to reach the ceiling of ReLU6."""
    return tuple(2 * torch.randn(shape, generator=_generator(seed, index)) for index, shape in enumerate(shapes))
