"""GELU and Mish, which no layers of NNIE compute. Each is x times a gate, and a sigmoid stands in for that gate.

The factors are levels of GFPQ, so that the chip holds them exactly.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...graph.nodes import Node, Value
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
    source = op["input"]
    readers = (
        [each for node in source.consumers for each in node.consumers if node.kind == "softplus"]
        if isinstance(source, Value)
        else []
    )
    if isinstance(source, Value) and not (readers and all(map(ends_gate, readers)) and op["beta"] == 1):
        raise Unsupported("NNIE has softplus only inside Mish. Use ReLU")
    net.explain(f"with its tanh a sigmoid, which makes {_MISH_NOTE}")
    gate = MISH.layers(net, x)
    return gate if isinstance(source, Value) else _before_tanh(gate)  # in training, the model's own tanh follows


def _before_tanh(gate: Tensor) -> Tensor:
    return gate.clamp(max=1 - 2.0**-23).atanh()


def ends_gate(node: Node) -> bool:
    source = node.inputs[0]
    is_after = source.producer is not None and source.producer.kind == "softplus"
    return node.kind == "tanh" and is_after and source.sole_consumer is node


# By kind, what the layers compute in float.
STAND_INS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: x * GELU(x),
    "mish": lambda x: x * MISH(x),
    "erf": lambda x: 2 * ERF(x) - 1,
    "softplus": lambda x: _before_tanh(MISH(x)),
}
