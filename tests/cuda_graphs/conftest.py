"""Without a GPU, a list of ATen calls stands in for a CUDA graph, and has its hazards.

A capture changes nothing, a replay runs no Python and works on the captured tensors, and whatever a real pool could
have overwritten becomes NaN.
"""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bitwright.cuda_graphs import replayer
from bitwright.graph.inputs import tensors_in
from bitwright.kernels.backends import forced_backend
from bitwright.torch_internals import tree_map_only, written_arguments


def alias(x):
    """The same memory, under a version counter of its own."""
    return x.data


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], set(), {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for x in tensors_in(written_arguments(op, args, kwargs or {})):
            if x.untyped_storage() not in self.made:
                self.before.setdefault(x.untyped_storage(), as_bytes(x.untyped_storage()).clone())
        given = tree_map_only(torch.Tensor, alias, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        old = {x.untyped_storage() for x in tensors_in(given)}
        new = {at: alias(y) for at, y in enumerate(tensors_in(result)) if y.untyped_storage() not in old}
        self.made.update(y.untyped_storage() for y in new.values() if not y.is_meta)
        if "empty" not in op.__name__ and (new or written_arguments(op, args, kwargs or {})):
            self.calls.append((op, given, new))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, (args, kwargs), new in self.calls:
                results = tensors_in(op(*args, **kwargs))
                for at, y in new.items():
                    y.copy_(results[at])

    def spoil(self, keeps_bytes=False):
        for _, _, new in self.calls:
            for y in new.values():
                if y.is_floating_point() or not keeps_bytes:
                    as_bytes(y.untyped_storage()).fill_(255 if y.is_floating_point() else 0)


class TapePool:
    device_type = "cpu"
    on_capture_stream = contextlib.nullcontext

    def __init__(self, device):
        self.device, self.tapes, self.last = device, weakref.WeakSet(), None

    @staticmethod
    def is_capturing():
        return False

    @contextlib.contextmanager
    def capturing(self):
        tape = Tape()
        try:
            with torch.random.fork_rng([]), tape:
                yield tape
        finally:
            for storage, before in tape.before.items():
                as_bytes(storage).copy_(before)
        self.tapes.add(tape)

    def crowds_out_eager(self):
        return False

    def take_turn(self):
        self.last = None
        for tape in self.tapes:
            tape.spoil()

    def replay(self, tape):
        tape.replay()
        if self.last is not None:  # backward has used the forward's memory, but for the snapshot of statistics
            self.last.spoil(keeps_bytes=True)
        self.last = tape

    def borrow(self, x):
        view = alias(x)
        return lambda: view

    random_state, set_random_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        yield "cuda"
        return
    monkeypatch.setattr(replayer, "Pool", TapePool)
    with forced_backend("reference"):  # Numba's kernels are no ATen calls
        yield "cpu"
