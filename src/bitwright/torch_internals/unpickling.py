"""The private APIs that read the files of `torch.save`."""

from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from torch import nn

from .lookup import needed


def _private(path: str) -> Any:
    # Not `needed_for`, since a damaged pickle raises AttributeError too.
    return needed(f"torch.{path}", "Reading a file from torch.save")


def load_with(file: BinaryIO, unpickler: type) -> Any:
    """Read any format of `torch.save` onto the CPU. Unlike `torch.load`, this never hands a file to TorchScript."""

    class Unpickler(unpickler):  # type: ignore[misc]
        def load(self) -> Any:
            # Old files record each module's class, and torch would compare its source, and may write a patch file.
            load_storage = self.persistent_load  # type: ignore[has-type]
            self.persistent_load = lambda saved: (
                saved[saved[0] == "module"]
                if isinstance(saved, tuple) and saved[0] != "storage"
                else load_storage(saved)
            )
            return super().load()

    pickle = SimpleNamespace(Unpickler=Unpickler, load=lambda file, **options: unpickler(file, **options).load())
    options = {"encoding": "latin1"}  # Python 2's strings may be any bytes
    if not _private("serialization:_is_zipfile")(file):
        return _private("serialization:_legacy_load")(file, "cpu", pickle, **options)
    with _private("serialization:_open_zipfile_reader")(file) as archive:
        return _private("serialization:_load")(archive, "cpu", pickle, **options)


def tensor_part(module: str, name: str) -> Any:
    """Return what a pickle needs under this name to make a plain, dense tensor. None if it is no such name.

    Each result is new or immutable, since a pickle can set attributes on it.
    """
    match module, name:
        case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
            return partial(_private(f"_utils:{name}"))
        case "torch._utils", (
            "_rebuild_parameter" | "_rebuild_parameter_with_state" | "_rebuild_device_tensor_from_cpu_tensor"
        ):
            return lambda data, *_: data
        case "torch._tensor" | "torch.tensor", "_rebuild_from_type" | "_rebuild_from_type_v2":
            return lambda rebuild, subclass, arguments, state: rebuild(*arguments)
        case "torch.nn.parameter", "Parameter":
            return lambda data=None, *_: nn.Parameter(data, requires_grad=False)
        case "torch.storage", "UntypedStorage":
            return SimpleNamespace(dtype=torch.uint8)
        case "torch" | "torch.cuda", _ if name.endswith("Storage"):
            return _private("serialization:StorageType")(name)
        case "torch", _ if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
    return None
