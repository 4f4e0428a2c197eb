"""Quantization-aware training in Ultralytics' own trainer.

`YOLO.train` builds the model anew and copies the weights, which would leave a prepared model behind. So once such a
model is prepared or unpickled, that method is wrapped. It then uses a trainer that prepares the new model too.
"""

import functools
from typing import Any

import torch
from torch import nn

from ...graph.ultralytics_models import is_from_ultralytics
from ...io.weights import observer_state
from ...runtime.install import install
from ...runtime.prepared import Runtime, find_runtime
from ...torch_internals import pickled_by_name

_EXAMPLE_SIZE = 640


def adopt(model: nn.Module) -> None:
    """Make a prepared model of Ultralytics stay prepared in its trainer, validator and predictor."""
    if is_from_ultralytics(model, "BaseModel"):
        vars(model)["fuse"] = unfused(model)


def release(model: nn.Module) -> None:
    vars(model).pop("fuse", None)


@pickled_by_name
def unfused(model: nn.Module) -> Any:
    from ultralytics.engine.model import Model

    if not hasattr(Model.train, "keeps_prepared"):
        Model.train = _keeping_prepared(Model.train)
    return _Unfused(model)


class _Unfused:
    """Stands in for `fuse`, which would remove the BatchNorms that a prepared model folds by itself."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        if find_runtime(self.model) is None:
            return type(self.model).fuse(self.model, *args, **kwargs)  # type: ignore[attr-defined]
        return self.model

    def __reduce__(self) -> tuple[Any, ...]:
        return unfused, (self.model,)


def _keeping_prepared(train: Any) -> Any:
    @functools.wraps(train)
    def wrapped(yolo: Any, trainer: Any = None, **arguments: Any) -> Any:
        if isinstance(yolo.model, nn.Module) and (runtime := find_runtime(yolo.model)) is not None:
            trainer = _preparing(trainer or yolo.task_map[yolo.task]["trainer"], runtime)
        return train(yolo, trainer, **arguments)

    vars(wrapped)["keeps_prepared"] = True
    return wrapped


def _preparing(base: Any, runtime: Runtime) -> type:
    settings, ranges = runtime.settings, observer_state(runtime.modules[""].state_dict())

    class Trainer(base):  # type: ignore[misc]
        def set_model_attributes(self) -> None:
            """This is the last step before the model is wrapped, and copied for its average."""
            super().set_model_attributes()
            side = self.args.imgsz if isinstance(self.args.imgsz, int) else _EXAMPLE_SIZE
            stride = max(int(self.model.stride.max()), 32)
            example = torch.zeros(1, self.data.get("channels", 3), *[-(-side // stride) * stride] * 2)
            observers = install(self.model, example.to(self.device), settings).observers
            adopt(self.model)
            if set(observers.names) <= ranges.keys():
                observers.load_state_dict({key: x for key, x in ranges.items() if key != "settings"}, strict=False)

    return Trainer
