"""What the file that a model was read from calls its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from ..errors import ArgumentError
from ..preprocess import IMAGE_CHANNELS

SIGNATURE = "_bitwright_signature"  # the attribute of the model that holds it


@dataclass(frozen=True)
class Port:
    """One input of a file."""

    name: str
    shape: tuple[int | None, ...] | None  # None where the file leaves it free
    dtype: torch.dtype

    @property
    def channels_last(self) -> bool:
        shape = self.shape or ()
        return len(shape) == 4 and shape[3] in IMAGE_CHANNELS and shape[1] not in IMAGE_CHANNELS and shape[2] != 1

    def is_planar(self, x: torch.Tensor) -> bool:
        """Return whether x is (N, C, H, W), though the file has this image channels-last."""
        return self.channels_last and self.shape is not None and x.shape[3] != self.shape[3]

    def fits(self, x: torch.Tensor) -> bool:
        if self.shape is None or x.dim() != len(self.shape):
            return self.shape is None
        sides = x.permute(0, 2, 3, 1).shape if self.is_planar(x) else x.shape
        return all(n is None or n == m for n, m in zip(self.shape, sides, strict=True))

    @property
    def image_shape(self) -> tuple[int | None, ...] | None:
        """Channels, height and width, if it can be an image."""
        if self.shape is None:
            return None, None, None
        sides = (self.shape[3], *self.shape[1:3]) if self.channels_last else self.shape[1:]
        return sides if len(sides) == 3 and sides[0] in (*IMAGE_CHANNELS, None) else None


@dataclass(frozen=True)
class Signature:
    """Whole-model pickles hold this, so a field that is added needs a default."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[str, ...] = ()
    results: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by module, the tensors that it returns
    joined: Mapping[str, str] = field(default_factory=dict)  # nodes that are now a part of a later one, and its module
    metadata: Mapping[str, str] = field(default_factory=dict)
    is_caffe: bool = False  # then exports keep the names unasked, and as they are


def signature_of(model: nn.Module) -> Signature | None:
    return vars(model).get(SIGNATURE)


def keeps_names(model: nn.Module, asked: bool) -> bool:
    """Return whether an export is to have the names of the model's file."""
    signature = signature_of(model)
    if asked and signature is None:
        raise ArgumentError("--keep-names needs a model that was read from a file, which has the names. Leave it out.")
    return signature is not None and (asked or signature.is_caffe)
