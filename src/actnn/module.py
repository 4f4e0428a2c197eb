"""The wrapper for a whole model."""

from functools import partial
from typing import Any

from torch import nn

from bitwright.torch_internals import on_replicas

from ._compression import run_compressed
from .qscheme import add_scheme


class QModule(nn.Module):
    """Compresses what `model` saves in train mode. Its layers, weights and state_dict stay as they are."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        _add_schemes(model)
        self.register_load_state_dict_pre_hook(_add_prefix)

    @staticmethod
    def convert_layers(module: nn.Module) -> None:
        """The same in place, with no wrapper."""
        _add_schemes(module)
        own = vars(module).get("forward")
        vars(module)["forward"] = partial(run_compressed, module, 0, own or partial(type(module).forward, module))
        if own is None:
            on_replicas(module, _convert_replica)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return run_compressed(self.model, 0, self.model, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)


def _add_schemes(model: nn.Module) -> None:
    for layer in model.modules():
        add_scheme(layer)


def _convert_replica(replica: nn.Module) -> None:
    """Its `forward` is still bound to the original."""
    vars(replica)["forward"] = partial(run_compressed, replica, 0, partial(type(replica).forward, replica))


def _add_prefix(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """For loading through a parent, such as DistributedDataParallel, which does not call `load_state_dict` here."""
    own = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({f"{prefix}model.{key.removeprefix(prefix)}": value for key, value in own.items()})
