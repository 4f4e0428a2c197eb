"""What tracing must know of Ultralytics' models, which need not be installed.

Their heads return their feature maps too, for the loss, unless they are told that they are being exported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_FOR_EXPORT = {"export": True, "format": "onnx", "dynamic": True}  # the last keeps a head from caching by batch size


def is_from_ultralytics(module: object, name: str = "") -> bool:
    """Return whether an object is of a class of that library, or of the one named."""
    return any(
        each.__module__.startswith("ultralytics.") and name in ("", each.__name__) for each in type(module).__mro__
    )


def switch_heads(model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """Make the heads return only the model's results. Return their attributes as they were."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    heads = [each for each in modules if hasattr(type(each), "export") and is_from_ultralytics(each)]
    before = {each: dict(vars(each)) for each in heads if not is_from_ultralytics(each, "Model")}
    for head in before:
        vars(head).update(_FOR_EXPORT)
    return before


@contextmanager
def deployed(model: nn.Module) -> Iterator[None]:
    before = switch_heads(model)
    try:
        yield
    finally:
        for head, attributes in before.items():
            for name in (*_FOR_EXPORT, "shape", "anchors", "strides"):
                vars(head).pop(name, None)
                vars(head).update({name: attributes[name]} if name in attributes else {})
