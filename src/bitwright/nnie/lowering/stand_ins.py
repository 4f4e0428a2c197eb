"""GELU and Mish, which no layers of NNIE compute. Each is x times a gate, and a sigmoid stands in for that gate.

The factors are levels of GFPQ, so that the chip holds them exactly.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...graph.nodes import Node
from ...graph.ops import Arguments
from .builder import Builder, Unsupported
from .pointwise import by_depthwise


class Gate(NamedTuple):
    """sigmoid(leaky_relu(factor * x + shift, slope))"""

    factor: float
    shift: float = 0.0
    slope: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x * self.factor + self.shift, self.slope).sigmoid()

    def layers(self, net: Builder, x: Tensor) -> Tensor:
        by_layer = partial(by_depthwise, factor=self.factor, shift=self.shift)
        y = net.best_of(x, lambda x: x * self.factor + self.shift, by_layer)
        return net.activate("Sigmoid", y if self.slope == 1 else net.activate("ReLU", y, negative_slope=self.slope))


GELU, ERF, MISH = Gate(2 ** (13 / 16)), Gate(2 ** (21 / 16)), Gate(2 ** (10 / 16), 0.372, 45 / 64)
_GELU_NOTE = "GELU as x * sigmoid(1.756 x), which is within 0.016 of it"
_MISH_NOTE = "Mish as x times a sigmoid with two slopes, which is within 0.008 of it"


def gelu(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain(_GELU_NOTE)
    return net.add("Eltwise", x, GELU.layers(net, x), operation="PROD")


def mish(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain(_MISH_NOTE)
    return net.add("Eltwise", x, MISH.layers(net, x), operation="PROD")


def erf(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    net.explain(f"a sigmoid, which makes {_GELU_NOTE}")
    return net.affine(ERF.layers(net, x), 2.0, -1.0)


def softplus(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """With the tanh after it, this is the gate of a Mish that is spelled out. The layers are those of both."""
    is_training = "in_mish" not in op  # which only `lower` adds, for planning and export
    if not (is_training or op["in_mish"]):
        raise Unsupported("NNIE has softplus only inside Mish. Use ReLU")
    net.explain(f"with its tanh a sigmoid, which makes {_MISH_NOTE}")
    gate = MISH.layers(net, x)
    return _before_tanh(gate) if is_training else gate  # where the model's own tanh follows


def _before_tanh(gate: Tensor) -> Tensor:
    return gate.clamp(max=1 - 2.0**-23).atanh()


def is_in_mish(node: Node) -> bool:
    """Return whether a node is the softplus or the tanh of tanh(softplus(x))."""
    first = node if node.kind == "softplus" else node.inputs[0].producer
    if first is None or first.kind != "softplus" or first.arguments["beta"] != 1:
        return False
    second = first.outputs[0].sole_consumer
    return second is not None and second.kind == "tanh"


# By kind, what the layers compute in float.
STAND_INS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: x * GELU(x),
    "mish": lambda x: x * MISH(x),
    "erf": lambda x: 2 * ERF(x) - 1,
    "softplus": lambda x: _before_tanh(MISH(x)),
}
