"""How far rounding may move a network's results, measured without the library.

The float model runs with its weights and every new tensor on a grid as coarse as the target's, at a random offset.
"""

import random

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.differential.runs import backward


def logarithmic(steps, octaves):
    """A grid with so many levels an octave, which flushes what lies so many octaves under the largest value."""

    def rounded(x, chance):
        offset = chance.random()
        levels = x.sign() * (((x.abs().log2() * steps + offset).round() - offset) / steps).exp2()
        return levels * (x.abs() > x.abs().max() * 2 ** (offset / 2 - octaves))

    return rounded


def linear(steps):
    """A grid with about so many levels between the extremes, one of which is zero."""

    def rounded(x, chance):
        step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / steps * (1 + chance.random() / 2)
        return (x / step).round() * step if step else x

    return rounded


class _Rounding(TorchFunctionMode):
    def __init__(self, rounded):
        super().__init__()
        self.rounded = rounded

    def __torch_function__(self, function, types, args=(), kwargs=None):
        first = args[0] if args and isinstance(args[0], Tensor) else None
        version = None if first is None else first._version
        if function is F.lp_pool2d:  # NNIE rounds the powers
            squares = first.square()
            squares.data.copy_(self.rounded(squares.data))
            args = ((squares + 1e-30).sqrt(), *args[1:])
        result = function(*args, **(kwargs or {}))
        if first is not None and first._version != version:
            self._round(first)
        elif isinstance(result, Tensor) and result._base is None and result is not first:
            if function is Tensor.amax:  # its backward looks for the result among the inputs
                result = result.clone()
            self._round(result)
        return result

    def _round(self, x):
        if x.is_floating_point() and x.requires_grad:
            x.data.copy_(self.rounded(x.data))  # unseen by autograd, so the gradient passes straight through


def noisy_results(case, grid, weight_grid, draw):
    """Return what `backward` does, for the float model in eval mode on these grids."""
    chance, model = random.Random(draw), case.model()
    for each in model.parameters():
        if each.dim() > 1:
            each.data.copy_(weight_grid(each.data, chance))
    forward = model.forward

    def noisy(*inputs):
        with _Rounding(lambda x: grid(x, chance)):
            return forward(*inputs)

    model.forward = noisy
    return backward(model, [grid(x, chance) for x in case.inputs()])
