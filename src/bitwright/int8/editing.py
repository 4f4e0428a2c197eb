"""Read and add the nodes of a marked ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from .marks import ACTIVATION, DOMAIN

LAYERS = ("Conv", "ConvTranspose", "Gemm")


def is_activation_mark(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type == ACTIVATION


def index_of(mark: ir.Node) -> int:
    return mark.attributes["index"].as_int()


def input_of(node: ir.Node, position: int = 0) -> ir.Value:
    """Return an input that the op requires."""
    value = node.inputs[position]
    assert value is not None
    return value


def constant_input(node: ir.Node, position: int, default: Any) -> Any:
    """Return an input as an array, `default` if it is omitted, or None if it is computed."""
    if position >= len(node.inputs) or (value := node.inputs[position]) is None:
        return default
    return None if value.const_value is None else value.const_value.numpy()


def initializer(graph: ir.Graph, name: str, values: Any, dtype: Any) -> ir.Value:
    """Return the initializer of that name, and add it if it is new."""
    if name not in graph.initializers:
        array = np.asarray(values.cpu().numpy() if isinstance(values, Tensor) else values, dtype)
        graph.register_initializer(ir.Value(name=name, const_value=ir.tensor(array, name=name)))
    return graph.initializers[name]


def new_node(op: str, inputs: Sequence[ir.Value | None], output: str | None, **attributes: Any) -> ir.Node:
    return ir.node(op, inputs, attributes, outputs=[ir.Value(name=output)], name=f"{output}/{op}")
