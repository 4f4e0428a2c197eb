"""The private APIs that steer Dynamo, the tracer of `torch.compile`. Most save the seconds that importing it takes."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .lookup import find, needed_for, unsupported

F = TypeVar("F", bound=Callable[..., Any])

_COMPILING = "Compiling a prepared model"


def _is_compiled_when_called() -> bool:
    return torch.compiler.is_dynamo_compiling()


# Truthy in code that runs eagerly inside `torch.compile`, which then tries to compile each function that it calls.
dynamo_is_watching: Callable[[], Any] = (
    find("torch._C:_dynamo.eval_frame.get_eval_frame_callback") or _is_compiled_when_called
)


def _skip_frames_of(function: Callable[..., Any]) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _why_frames_cannot_be_skipped() -> Exception | None:
    try:
        _skip_frames_of(lambda: None)
    except (AttributeError, TypeError) as error:
        return error.with_traceback(None)
    return None


_cannot_skip = _why_frames_cannot_be_skipped()


def never_compiled(function: F) -> F:
    """Keep the compiler out of the function and its callees, when called at a graph break. It can still be inlined.

    Code that cannot do without this under the compiler calls `require_never_compiled`.
    """
    if _cannot_skip is None:
        _skip_frames_of(function)
    return function


def require_never_compiled(feature: str) -> None:
    if _cannot_skip is not None:
        raise unsupported(feature, _cannot_skip)


def breaks_graph(function: F) -> F:
    """Act as `torch.compiler.disable`, without importing the compiler."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only a compiler that does not know the marks gets here.
        is_traced = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if is_traced else function)(*args, **kwargs)

    vars(call)["_torchdynamo_disable"] = True
    return never_compiled(cast(F, call))


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Act as `torch.compiler.assume_constant_result`, without importing the compiler."""

    @wraps(function)
    def call() -> None:
        if torch.compiler.is_dynamo_compiling():
            raise unsupported(_COMPILING, "the compiler ignores _dynamo_marked_constant")
        function()

    vars(call)["_dynamo_marked_constant"] = True
    return call


def cause_in_compiler(error: BaseException | None) -> BaseException | None:
    """Return what a back end of `torch.compile` raised, if `error` is Dynamo's wrapping of that."""
    if error is None or not type(error).__module__.startswith("torch."):
        return None
    return getattr(error, "inner_exception", error.__context__)


@needed_for(_COMPILING)
def show_to_modes_when_traced(functions: Iterable[Callable[..., Any]]) -> None:
    """Make Dynamo show a function mode calls such as F.hardswish and F.pad, as eager torch does."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update(functions, [torch._C._nn.pad])


def traceable_in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the one method that torch 2.11's Dynamo cannot trace under a function mode."""
    return torch.unflatten if function is Tensor.unflatten else function
