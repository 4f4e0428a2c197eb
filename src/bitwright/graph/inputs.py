"""The arguments of a model's calls: by position, or by keyword from a dict."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..torch_internals import tree_leaves, tree_map_only

Inputs = tuple[Any, ...]  # the arguments of one call of a model; keyword arguments are one `Keywords` alone
LABEL_KEYS = ("labels", "label", "targets", "target")


class Keywords(NamedTuple):
    """Keyword arguments, set apart from a dict that the model takes as one argument."""

    by_name: dict[str, Any]


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor)]


def keywords_of(inputs: Inputs) -> dict[str, Any]:
    return inputs[0].by_name if inputs and isinstance(inputs[0], Keywords) else {}


def call_model(model: nn.Module, inputs: Inputs) -> Any:
    keywords = keywords_of(inputs)
    return model(**keywords) if keywords else model(*inputs)


def call_on_copy(model: nn.Module, inputs: Inputs, device: torch.device | None = None) -> Any:
    """Call the model on a copy of the inputs. It may write into them, as with `x /= 255`, and they are used again."""
    return call_model(model, tree_map_only(Tensor, lambda x: x.to(device or x.device, copy=True), inputs))


def parameter_names(model: nn.Module) -> list[str]:
    """Return the names by which the model's forward takes arguments."""
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def takes_any_keyword(model: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())


def _is_extra_input(key: str, value: Any) -> bool:
    """Return whether `**kwargs` should get this entry of a batch, which labels and file names should not."""
    return key not in LABEL_KEYS and bool(tensors_in(value))


def readings(model: nn.Module, example_inputs: Any) -> list[Inputs]:
    """Return the calls that the example can mean, likeliest first. A dict is keyword arguments, or one argument."""
    if not isinstance(example_inputs, Mapping):
        return [example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)]
    names = parameter_names(model)
    is_open = takes_any_keyword(model)
    given = {key: each for key, each in example_inputs.items() if key in names or (is_open and key not in LABEL_KEYS)}
    both = [(Keywords(given),), (example_inputs if tensors_in(example_inputs) else dict(example_inputs),)]
    return both if any(key in names for key in given) else both[::-1][: 2 if given else 1]


@dataclass(frozen=True)
class CallForm:
    """How the example called the model, which tells the inputs in a batch from its labels."""

    arity: int  # how many arguments it had
    keywords: tuple[str, ...] = ()  # their names, if it gave them by name
    parameters: tuple[str, ...] = ()  # the forward's own, in order; none if it took a dict as one argument
    takes_any: bool = False  # whether the forward has **kwargs

    @staticmethod
    def of(model: nn.Module, example: Inputs) -> "CallForm":
        keywords, takes_dict = tuple(keywords_of(example)), isinstance(example[0], Mapping)
        return CallForm(
            len(keywords or example),
            keywords,
            () if takes_dict else tuple(parameter_names(model)),
            takes_any_keyword(model),
        )

    def split(self, batch: Any) -> tuple[Inputs, Any]:
        """Return a batch as the model's arguments, and its labels or None."""
        parts = tuple(batch) if isinstance(batch, tuple | list) and batch else (batch,)
        first, labels = parts[0], parts[1] if len(parts) > 1 else None
        if isinstance(first, Keywords):
            return (first,), labels
        if isinstance(first, Mapping) and (self.keywords or self.parameters):
            return (self._keywords_in(first),), next((first[key] for key in LABEL_KEYS if key in first), labels)
        if self.arity > 1 and isinstance(first, tuple | list) and len(first) == self.arity:
            inputs = tuple(first)
        else:
            inputs, labels = parts[: self.arity], parts[self.arity] if len(parts) > self.arity else None
        if self.keywords:
            return (Keywords(dict(zip(self.keywords, inputs, strict=False))),), labels
        return inputs, labels

    def _keywords_in(self, batch: Mapping[str, Any]) -> Keywords:
        """Take what the model takes. Labels that the example lacked would make it return a loss."""
        others = [name for place, name in enumerate(self.parameters) if self._wants(place, name)]
        found = {name: batch[name] for name in (*self.keywords, *others) if name in batch}
        if self.takes_any and found:
            found |= {key: each for key, each in batch.items() if _is_extra_input(key, each)}
        if not found:
            raise ArgumentError(
                f"A batch has the keys {list(batch)}, and the model takes {list(self.keywords or others)}. Rename "
                "them, or give each batch as a tuple."
            )
        return Keywords(found)

    def _wants(self, place: int, name: str) -> bool:
        return name not in LABEL_KEYS or (not self.keywords and place < self.arity)

    def in_order(self, args: Inputs, kwargs: dict[str, Any]) -> dict[str | int, Any]:
        """Return one call's arguments, by position or name, in the order that the example had them."""
        names = self.keywords or self.parameters
        named: dict[str | int, Any] = dict([*enumerate(args), *kwargs.items()])

        def rank(key: str | int) -> int:
            name = self.parameters[key] if isinstance(key, int) and key < len(self.parameters) else key
            return names.index(name) if name in names else len(names)

        return {key: named[key] for key in sorted(named, key=rank)}
