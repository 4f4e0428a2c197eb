"""Recipes for the vectors that a forward computes from its modules' tensors, as a frozen BatchNorm does.

A scale that folds into a layer is needed before the forward gets to computing it. A recipe is plain data, since pickled
models hold it: a number, {"tensor": [module path, name]}, or {"call": method name, "args": [...], "kwargs": {...}}.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..torch_internals import tree_map_only, version
from .inputs import tensors_in

Recipe = Any
_CASTS = ("to", "float", "half", "bfloat16", "double", "type", "type_as", "contiguous", "clone")
# Methods that give the same for the same arguments, without the underscores of an operator.
_METHODS = (
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem", "detach"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "rtruediv", "true_divide", "neg", "pow"),
    *("reciprocal", "sqrt", "rsqrt", "exp", "abs", "sigmoid", "tanh", "clamp"),
)
_SHAPING = _METHODS[:6]
_MAX_EPS = 1e-2


def is_vector(x: Tensor) -> bool:
    return x.numel() <= max(x.shape, default=1)


def compacted(x: Tensor) -> Tensor:
    """Shorten each axis along which a fixed tensor repeats itself to one, as if to undo `expand`."""
    for axis in reversed(range(x.dim())) if not (is_vector(x) or x.is_meta) else ():
        is_expanded = x.stride(axis) == 0
        if is_expanded or (not x.requires_grad and x.shape[axis] and bool((x == x.narrow(axis, 0, 1)).all())):
            x = x.narrow(axis, 0, 1)
    return x


def is_outer_product(x: Tensor) -> bool:
    """Return whether a matrix is its first column times a row."""
    return not x.is_meta and x.numel() > 0 and torch.allclose(torch.outer(x[:, 0], x[0] / x[0, 0]), x, 1e-4, 0)


class Recipes:
    """Notes how each vector of one traced forward came about."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.known = WeakIdKeyDictionary()  # tensor: (recipe, version)
        for path, module in modules.items():
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items()]
            for name, x in own:
                if type(x) in (Tensor, nn.Parameter) and is_vector(x) and x.is_floating_point():
                    self.known.setdefault(x, ({"tensor": [path, name]}, version(x)))

    def of(self, x: Any) -> Recipe | None:
        if not isinstance(x, Tensor):
            return None
        recipe, noted = self.known.get(x, (None, None))
        return recipe if recipe is not None and noted == version(x) else None

    def note(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "")
        if not (isinstance(result, Tensor) and args and isinstance(args[0], Tensor) and result.is_floating_point()):
            return
        recipe, method = None, name.removeprefix("__").removesuffix("__")
        numbers = [each for each in (*args, *kwargs.values()) if isinstance(each, int | float)]
        is_method = method in _METHODS and all(_is_fixed(method, each) for each in numbers)
        if name in _CASTS:  # folding has its own type and device
            recipe = self.of(args[0])
        elif is_method and is_vector(result) and all(self.of(x) for x in tensors_in((args, kwargs))):
            recipe = {"call": name, **tree_map_only(Tensor, self.of, {"args": list(args), "kwargs": kwargs})}
        if recipe is not None and not any(result is each for each in args):
            recipe = recipe if torch.is_grad_enabled() else {"call": "detach", "args": [recipe], "kwargs": {}}
            self.known[result] = (recipe, version(result))


def _is_fixed(method: str, number: float) -> bool:
    """Tell a formula's own numbers, such as an eps, from a factor that a schedule may change unseen."""
    if method in ("add", "radd", "rsub"):
        return 0 <= number <= _MAX_EPS or number == 1
    return method in (*_SHAPING, "pow") or (method in ("rdiv", "rtruediv") and number == 1)


def evaluate(recipe: Recipe, modules: Mapping[str, nn.Module], device: torch.device) -> Any:
    """Compute the vector from the modules' tensors as they are now, with gradients, in float32 at least."""
    if not isinstance(recipe, dict):
        return recipe
    if "tensor" in recipe:
        x = getattr(modules[recipe["tensor"][0]], recipe["tensor"][1])
        return x.to(device, torch.promote_types(x.dtype, torch.float32))
    first, *rest = (evaluate(each, modules, device) for each in recipe["args"])
    named = {name: evaluate(each, modules, device) for name, each in recipe["kwargs"].items()}
    return getattr(first, recipe["call"])(*rest, **named)


def modules_in(recipe: Recipe) -> set[str]:
    """Return the paths of the modules whose tensors the recipe reads."""
    if not isinstance(recipe, dict):
        return set()
    if "tensor" in recipe:
        return {recipe["tensor"][0]}
    return {path for each in (*recipe["args"], *recipe["kwargs"].values()) for path in modules_in(each)}
