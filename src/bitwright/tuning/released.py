"""Go on from a resume file that version 0.1 wrote for an ONNX model, which it read with other modules."""

import torch.nn.functional as F
from torch import nn

from ..graph.signature import signature_of
from .teacher import State

_MIN_COSINE = 0.95  # fine-tuning moves a layer's weights by far less


def from_released_import(model: nn.Module, saved: dict[str, State]) -> dict[str, State] | None:
    """Return the file's best weights under today's names, or None if they are not this model's.

    That version's identity hashes modules that are gone, so the weights themselves must show whose they are. The
    ranges are measured anew, and Adam's averages start again.
    """
    signature, own = signature_of(model), dict(model.named_parameters())
    stored = saved.get("best", {})
    ranges = [name for name in stored if name.endswith("bitwright")]
    if signature is None or signature.is_caffe or not ranges:
        return None
    best: State = {}
    for name, x in stored.items():
        module, _, key = name.rpartition(".")
        if (now := f"{signature.joined.get(module, module)}.{key}") in own and own[now].shape == x.shape:
            best[now] = x
        elif name not in ranges:
            return None
    layers = [name for name in best if own[name].dim() > 1]
    cosines = (F.cosine_similarity(best[name].flatten(), own[name].detach().cpu().flatten(), 0) for name in layers)
    return {"best": best} if layers and all(each > _MIN_COSINE for each in cosines) else None
