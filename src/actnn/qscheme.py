"""A layer's view of adaptive compression: the bits that its input gets, and the size of its gradients."""

import warnings
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bitwright import BitwrightWarning
from bitwright.compress.allocation import Allocator
from bitwright.errors import ArgumentError
from bitwright.torch_internals import BatchNormBase, ConvBase

from .conf import config

_AVERAGING = 0.5  # how much of a sample's scale each step replaces
_schemes: "weakref.WeakKeyDictionary[QScheme, None]" = weakref.WeakKeyDictionary()  # in order of creation
allocators: "weakref.WeakSet[Allocator]" = weakref.WeakSet()


class _Listing:
    """The living schemes of one kind. A list would keep every model alive."""

    def __get__(self, instance: Any, kind: Any) -> list["QScheme"]:
        return [each for each in _schemes if each.is_norm == kind.is_norm]


class QScheme:
    """The `scheme` of a convolution or Linear. `num_locations` and `depthwise_groups` are read from the weight."""

    num_samples: ClassVar[int] = 1  # in the training set, for `config.use_gradient`
    batch: ClassVar[Any] = None  # which of those the present batch holds
    update_scale: ClassVar[bool] = True
    is_norm: ClassVar[bool] = False
    layers = _Listing()

    # Defaults, for a scheme that ActNN pickled too.
    group = 0
    fixed_bits: float | None = None
    given_bits: float | None = None
    _table: Tensor | None = None
    _energy: tuple[Tensor, int] | None = None

    def __init__(
        self, layer: nn.Module | None = None, group: int = 0, num_locations: int = 1, depthwise_groups: int = 1
    ) -> None:
        self.__setstate__({"layer": layer, "group": group})
        self.num_locations, self.depthwise_groups = num_locations, depthwise_groups

    @property
    def layer(self) -> nn.Module | None:
        return self._layer and self._layer()

    @property
    def bits(self) -> float:
        """The average width of the layer's input. One that is set here holds until `allocate_perlayer` is called."""
        return self.fixed_bits or self.given_bits or config.bits_of(self.group)

    @bits.setter
    def bits(self, bits: float) -> None:
        if not 1 <= bits <= 8:
            raise ArgumentError(f"A scheme's bits must be from 1 to 8. Got {bits!r}.")
        self.fixed_bits = float(bits)

    @property
    def scales(self) -> Tensor:
        """The mean squared norm of a sample's gradient at the output. With `config.use_gradient`, one for each."""
        if not config.use_gradient:
            return torch.zeros(1) if self._energy is None else (self._energy[0] / self._energy[1]).float()
        if self._table is None or len(self._table) != QScheme.num_samples:
            self._table = torch.zeros(QScheme.num_samples, device="cpu")
        return self._table

    def get_scale(self) -> Tensor:
        """Return `scales` for the present batch. A sample that is new gets the batch's mean."""
        if (batch := _batch()) is None:
            return self.scales
        found = self.scales[batch]
        return found.where(found > 0, found.mean() + 1e-9)

    def set_scale(self, grad: Tensor) -> None:
        self.note_gradient(grad, grad.detach().float().square().sum(), len(grad))

    @staticmethod
    def allocate_perlayer() -> None:
        """Share the bits among the layers now, by the last backward. This waits for the GPU."""
        for scheme in _schemes:
            scheme.fixed_bits = None
        for allocator in allocators:
            allocator.allocate_now()

    # What the allocator calls.

    def sample_weights(self, samples: int) -> Tensor | None:
        return None if self.is_norm or _batch(samples) is None else self.get_scale()

    def note_gradient(self, grad: Tensor, energy: Tensor, samples: int) -> None:
        if not QScheme.update_scale:
            return
        self._energy = energy, samples
        if not self.is_norm and (batch := _batch(len(grad))) is not None:
            found = torch.linalg.vector_norm(grad.detach().reshape(len(grad), -1), dim=1, dtype=torch.float32).cpu()
            before = self.scales[batch]
            after = before.lerp(found.square(), _AVERAGING)
            self.scales[batch] = after.where(after.isfinite(), before)  # as when a loss scale overflows

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_layer"} | {"layer": self.layer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        layer = vars(self).pop("layer", None)
        self._layer: Any = None if layer is None else weakref.ref(layer)  # a cycle would delay freeing its memory
        _schemes[self] = None


class QBNScheme(QScheme):
    """The `scheme` of a BatchNorm. One allocation serves both kinds."""

    is_norm = True

    def __init__(self, group: int = 0) -> None:
        super().__init__(None, group)


def _batch(samples: int | None = None) -> Tensor | None:
    """Return the present batch's indices, if scales are kept by sample, and a tensor of that many has one for each."""
    if not config.use_gradient:
        return None
    batch = None if QScheme.batch is None else torch.as_tensor(QScheme.batch, device="cpu").reshape(-1)
    if batch is None or batch.max() >= QScheme.num_samples:
        message = (
            "config.use_gradient has no effect without QScheme.num_samples, the size of the training set, and before "
            "each forward QScheme.batch, the indices that actnn.DataLoader gives."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=1)
        return None
    return batch if samples in (None, len(batch)) else None


def add_scheme(layer: nn.Module, group: int = 0) -> None:
    """Give a layer its `scheme` if it is of a kind that has one. That is None at the levels with fixed bits."""
    if "scheme" in vars(layer) or getattr(layer, "scheme", None) is not None:
        return
    if isinstance(layer, BatchNormBase):
        vars(layer)["scheme"] = QBNScheme(group) if config.adaptive_bn_scheme else None
    elif isinstance(layer, ConvBase | nn.Linear):
        vars(layer)["scheme"] = QScheme(layer, group) if config.adaptive_conv_scheme else None
