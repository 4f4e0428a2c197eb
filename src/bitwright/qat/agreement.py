"""Keeps the ranges the same on all the ranks of DDP or FSDP2, with one small collective a step."""

import torch
from torch import Tensor

from .. import ranks
from ..kernels.tracing import opaque
from ..torch_internals.parallel import Peers, ddp_peers


def agreed(seen: Tensor, waiting: Tensor, peers: Peers | None, may_wait: bool) -> Tensor:
    """What all ranks saw in this step. Until its last micro-batch that gathers in `waiting`, and the result is zero."""
    if peers is not None:
        return _agreed(seen, waiting, peers, may_wait)
    return agreed_under_ddp(seen, waiting, may_wait) if ranks.is_job() else seen


@opaque(fake=lambda seen, waiting, may_wait: torch.empty_like(seen), mutates=("waiting",))
def agreed_under_ddp(seen: Tensor, waiting: Tensor, may_wait: bool) -> Tensor:
    """An op, so that a compiled model asks at run time whether DDP is running it."""
    peers = ddp_peers()
    return seen.clone() if peers is None else _agreed(seen, waiting, peers, may_wait)


def _agreed(seen: Tensor, waiting: Tensor, peers: Peers, may_wait: bool) -> Tensor:
    if peers.accumulates and may_wait:
        waiting.clamp_(min=seen)
        return torch.zeros_like(seen)
    total = seen.maximum(waiting)
    waiting.zero_()
    return ranks.reduced(total, "MAX", peers.groups)
