"""Models whose weights or graph cannot be read as they are."""

from torch import nn

from ..errors import ArgumentError
from ..torch_internals.parallel import sharded_modules

NNIEQAT_HOOKS = "_nnieqat_hooks"  # the attribute in which that package notes them


def require_plain(model: nn.Module, verb: str) -> None:
    if not isinstance(model, nn.Module):
        return  # `record` says what is wrong
    if sharded_modules(model):
        raise ArgumentError(
            f"{verb} needs whole weights, and this model is sharded. Call it before fully_shard, or on an unsharded "
            "copy that has loaded the full state_dict."
        )
    if any(NNIEQAT_HOOKS in vars(module) for module in model.modules()):
        raise ArgumentError(
            f"{verb} cannot see through nnieqat's hooks. Build the model anew, without them, and give it the weights "
            "with nnieqat.load_checkpoint(new, model.state_dict())."
        )
