"""Capture CUDA graphs into memory that they share. This is the only file here that needs a GPU."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import abandon_capture, expandable_segments, free_cublas_workspaces

_EAGER_SLACK = 1.5  # torch's ordinary cache wastes more than a pool


class Pool:
    """The memory of some graphs, of which one runs at a time. It is freed with the last of them."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.current_stream(device)  # of the last replay
        self.size = 0

    @staticmethod
    def is_capturing() -> bool:
        return torch.cuda.is_current_stream_capturing()

    def on_capture_stream(self) -> Any:
        """Return a context for autograd nodes that a captured backward will run."""
        return torch.cuda.stream(_capture_stream(self.device))

    @contextmanager
    def capturing(self) -> Iterator[Any]:
        """Record the block's GPU work in the graph that this yields. None of it runs."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        torch.cuda.synchronize(self.device)
        # A graph holds the address of cuBLAS's workspace, which torch frees at will. So each gets one in its own pool.
        free_cublas_workspaces()
        torch.cuda.empty_cache()  # the pool cannot use what eager steps have left cached
        before = torch.cuda.memory_reserved(self.device)
        gc.disable()  # freeing another graph would spoil the capture
        try:
            # One growing segment wastes less than a segment for each size.
            with torch.cuda.device(self.device), self.on_capture_stream(), expandable_segments():
                self._begin(graph, self.handle)
                try:
                    yield graph
                except BaseException:
                    with suppress(RuntimeError):
                        self._end(graph)
                    raise
                self._end(graph)
        finally:
            free_cublas_workspaces()
            self.size += torch.cuda.memory_reserved(self.device) - before
            if collects:
                gc.enable()

    @staticmethod
    def _begin(graph: Any, handle: Any) -> None:
        with torch.inference_mode(False):  # it makes the generator's state, which later graphs write to
            graph.capture_begin(handle, capture_error_mode="thread_local")  # a DataLoader's thread goes on pinning

    def _end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            abandon_capture(self.device, self.handle)
            # Only a capture that ends well takes the random generator out of capture mode.
            self._begin(trivial := torch.cuda.CUDAGraph(), None)
            torch.zeros(1, device=self.device)
            trivial.capture_end()
            raise

    def crowds_out_eager(self) -> bool:
        """Return whether the GPU has no room for an eager step as large as the captured ones."""
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device) - self.size
        return torch.cuda.mem_get_info(self.device)[0] + cached < _EAGER_SLACK * self.size

    def replay(self, graph: Any) -> None:
        graph.replay()

    def take_turn(self) -> None:
        """Make the current stream wait for the pool's last user."""
        if (stream := torch.cuda.current_stream(self.device)) != self.stream:
            stream.wait_stream(self.stream)
            self.stream = stream

    def borrow(self, x: Tensor) -> Callable[[], Tensor]:
        """Return what makes a view of x that does not own its memory, so that later captures can use that too.

        Call it once the capture is over.
        """
        if not x.numel():
            return partial(torch.empty, x.shape, dtype=x.dtype, device=x.device)
        span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
        memory = {"shape": (span * x.element_size(),), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
        return partial(_view, SimpleNamespace(__cuda_array_interface__=memory), x.dtype, x.shape, x.stride())

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)


def _view(memory: Any, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    return torch.as_tensor(memory).view(dtype).as_strided(shape, strides)


@cache
def _capture_stream(device: torch.device) -> Any:
    """The allocator reuses memory only within a stream, so all captures take the same."""
    return torch.cuda.Stream(device)
