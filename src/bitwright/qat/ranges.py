"""The activation ranges of a prepared model: its only state beyond the float model's."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..capture.record import tensors_in
from ..errors import BitwrightWarning, PlanError
from .following import Policy, followed_ranges
from .plan import Quantizer

RANGES = "bitwright"  # the attribute that holds them, and so a part of the state_dict keys
STATE_VERSION = 1
_STRETCH = ":stretch"  # ends the key of a learned factor
_PATIENCE = 100  # training forwards
_MOST_LEARNED = 30.0  # which keeps its exponential finite and above zero

DATA_PARALLEL = (
    "nn.DataParallel cannot run a prepared model on several devices, because its replicas would call the original. "
    "Use DistributedDataParallel."
)


class Ranges(nn.Module):
    """One (low, high) row a quantizer, in one tensor so that all are updated together.

    In a state_dict each row has its own key, so a checkpoint does not depend on the order of the rows.
    """

    bounds: Tensor

    def __init__(self, quantizers: list[Quantizer], device: torch.device, policy: Policy) -> None:
        super().__init__()
        self.names = [quantizer.name for quantizer in quantizers]
        self.frozen, self.policy = False, policy
        self._known = self._complete = False
        self._forwards = 0
        self.register_buffer("bounds", torch.zeros(len(quantizers), 2, dtype=torch.float32, device=device), False)
        # The logarithm of a learned factor on each range, so that no step can make a scale negative.
        self.stretch = nn.Parameter(self.bounds.new_zeros(len(quantizers))) if policy == "learned" else None
        # These follow the model between devices, but are not buffers: weight averaging and DDP must skip them.
        ties = [(quantizer.row, row) for quantizer in quantizers for row in quantizer.sources]
        self.constants = {"ties": torch.tensor(ties, dtype=torch.int64, device=device).reshape(-1, 2)}
        self.waiting = torch.zeros_like(self.bounds)  # what this rank has seen since the ranks last agreed

    def forward(self, x: Any) -> Any:
        return x  # for a container that calls all its children

    def extra_repr(self) -> str:
        return f"{len(self.names)} ranges" + (", frozen" if self.frozen else "")

    def known(self) -> bool:
        """Whether real data has been seen. Only asks the device until the answer is yes."""
        if not self._known and not torch.compiler.is_compiling():
            self._known = bool(self.bounds.any())
        return self._known

    def complete(self) -> bool:
        """Whether every quantizer has a range. Training gives none to an op that only eval mode runs."""
        if not self._complete and not torch.compiler.is_compiling():
            self._complete = bool(self.reach().any(1).all())
        return self._complete

    def reach(self, gains: Sequence[tuple[int, float]] = ()) -> Tensor:
        """How far each range goes below and above zero, with some rows multiplied."""
        reach, ties = self._stretched().abs(), self.constants["ties"]
        for row, gain in gains:
            reach[row] *= gain
        if not ties.shape[0]:
            return reach
        return reach.scatter_reduce(0, ties[:, :1].expand(-1, 2), reach[ties[:, 1]], "amax", include_self=False)

    def _stretched(self) -> Tensor:
        if self.stretch is None or self.frozen:
            return self.bounds
        return self.bounds * self.stretch.detach().clamp(-_MOST_LEARNED, _MOST_LEARNED).exp()[:, None]

    def freeze(self) -> None:
        self.bounds.copy_(self._stretched())
        self.forget_stretch()
        self.frozen = True

    def forget_stretch(self) -> None:
        if self.stretch is not None:
            self.stretch.detach().zero_()

    def replace(self, reach: Tensor) -> None:
        self.bounds.copy_(torch.stack([0.0 - reach[:, 0], reach[:, 1]], dim=1))

    def start(self, seen: Tensor) -> None:
        """Take the ranges from a batch, where there were none before."""
        self.replace(seen)
        self.waiting.zero_()
        self._known, self._complete = torch.compiler.is_compiling(), False
        self.known()
        self.complete()

    def follow(self, seen: Tensor) -> None:
        self.replace(followed_ranges(self.bounds, seen, self.policy))
        if self.stretch is not None and not torch.compiler.is_compiling():
            self._forwards += 1
            if self._forwards == _PATIENCE and self.stretch.requires_grad and not self.stretch.any():
                message = "The learned ranges have not moved. Make the optimizer after prepare(), so that it has them."
                warnings.warn(message, BitwrightWarning, stacklevel=1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to another device, but not to another type."""
        device = fn(self.bounds).device
        super()._apply(lambda x: x.to(device))
        self.gather_on_device()
        return self

    def gather_on_device(self) -> None:
        """FSDP2 moves parameters and buffers without telling the module."""
        device = self.bounds.device
        if self.waiting.device != device:
            self.waiting = torch.zeros_like(self.bounds)
            self.constants = {name: each.to(device) for name, each in self.constants.items()}

    def __getattr__(self, name: str) -> Any:
        """Distributed checkpoints look each key of the state_dict up as an attribute."""
        if name == "version":
            return STATE_VERSION
        if ":" in name and (own := name.removesuffix(_STRETCH)) in self.names:
            return (self.bounds if own == name or self.stretch is None else self.stretch)[self.names.index(own)]
        return super().__getattr__(name)

    def _replicate_for_data_parallel(self) -> Self:
        raise PlanError(DATA_PARALLEL)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}version"] = torch.tensor(STATE_VERSION, device=self.bounds.device)
        destination[f"{prefix}frozen"] = torch.tensor(int(self.frozen), device=self.bounds.device)
        destination.update({prefix + name: row for name, row in zip(self.names, _apart(self.bounds), strict=True)})
        if self.stretch is not None:
            stretch = self.stretch.detach()
            destination[f"{prefix}stretch"] = stretch.clone()  # for code that looks parameters up by name
            destination.update(
                {prefix + name + _STRETCH: each for name, each in zip(self.names, _apart(stretch), strict=True)}
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        stored.pop("stretch", None)
        if not stored:
            return  # a float checkpoint
        if int(stored.get("version", STATE_VERSION)) > STATE_VERSION:
            error_msgs.append(f"The ranges are in format {int(stored['version'])}. Upgrade bitwright to load them.")
            return
        expected = dict.fromkeys(["version", "frozen", *self.names])
        missing_keys.extend(prefix + name for name in expected if name not in stored)
        unexpected_keys.extend(prefix + name for name in stored if name.removesuffix(_STRETCH) not in expected)
        rows = [stored.get(name, row) for name, row in zip(self.names, self.bounds, strict=True)]
        if any(row.shape != (2,) for row in rows):
            error_msgs.append(f"Each range under {prefix!r} must be a (low, high) pair.")
            return
        self.bounds.copy_(torch.stack([row.detach().to(self.bounds) for row in rows]))
        none = self.bounds.new_zeros(())
        stretch = torch.stack([stored.get(name + _STRETCH, none).detach().to(none) for name in self.names])
        if self.stretch is None:
            self.bounds *= 1 if stored.get("frozen") else stretch.clamp(-_MOST_LEARNED, _MOST_LEARNED).exp()[:, None]
        else:
            self.stretch.detach().copy_(stretch)
        self.waiting.zero_()
        self.frozen = bool(stored.get("frozen", self.frozen))
        self._known = self._complete = False
        self.known()
        self.complete()


def _apart(x: Tensor) -> list[Tensor]:
    """The rows, in x's own memory, so that an average can be written into them. Each has a storage of its own, though,
    since safetensors takes views of one storage for ties, and drops them."""
    if type(x) is not Tensor or x.is_meta:
        return list(x)
    starts = [row.storage_offset() * x.element_size() for row in x]
    size, shape, memory = x[0].nbytes, x.shape[1:], x.untyped_storage()
    return [x.new_empty(0).set_(memory[start : start + size]).view(shape) for start in starts]


def has_data(inputs: Any, device: torch.device) -> Tensor:
    """False for empty and all-zero inputs. Biases give later tensors a range even then, but not one worth keeping."""
    found = torch.zeros((), dtype=torch.bool, device=device)
    for x in tensors_in(inputs):
        found = found | x.any().to(device)
    return found
