"""Notice that a prepared model was edited, and tell a swap that its plan still fits from one that it does not."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn

from ..errors import PlanError
from ..graph.intercept import our_forward
from ..plan.plan import Plan
from ..torch_internals import BatchNormBase, DropoutBase, children_of, is_built
from .observers import Observers

ADDED = "+"  # begins the path of a module that the plan does not know
_SETTINGS = (int, float, str, tuple, FunctionType, BuiltinFunctionType)
_FREE = ("training", "inplace", "forward")  # attributes that the plan does not depend on


class Snapshot:
    """The children and the forward of every module, in a form that is quick to compare before each forward."""

    def __init__(self, model: nn.Module, earlier: "Snapshot | None") -> None:
        self.modules = [each for each in model.modules() if is_built(each)]
        self.children = [dict(children_of(each)) for each in self.modules]
        # Weak, to tell a forward that another library has wrapped, which lives on, from one that is replaced.
        self.forwards = {each: weakref.ref(ours) for each in self.modules if (ours := our_forward(each)) is not None}
        if earlier is not None:
            self.forwards = {each: ours for each, ours in earlier.forwards.items() if ours()} | self.forwards

    def holds(self) -> bool:
        same_children = list(map(children_of, self.modules)) == self.children
        return same_children and all(map(operator.call, self.forwards.values()))


class Edits:
    """How a model differs from the one that was planned. A difference that the plan cannot follow is raised."""

    def __init__(self, plan: Plan, planned: Mapping[str, nn.Module], snapshot: Snapshot | None, part: str = "") -> None:
        """Look at one `part` of the model. `planned` has the modules under all their paths."""
        ran = [*plan.weighted_modules, *plan.groups_by_module, *(plan.graph.results if plan.graph else ())]
        self.plan = plan
        self.is_copy = snapshot is None  # which cannot tell a wrapped forward from a foreign one
        self.planned, self.ran = planned, {planned[path] for path in ran if path in planned}
        self.wrapped = set() if snapshot is None else {each for each, ours in snapshot.forwards.items() if ours()}
        self.swaps: dict[str, nn.Module] = {}  # by path, modules that can take the place of the planned ones
        self.bare: dict[str, nn.Module] = {}  # those that have lost our forward, and got no other
        self.added: dict[int, str] = {}  # by the id of each new parameter, the path of its module
        self.new_functions: dict[str, nn.Module] = {}  # added modules without weights, to be noticed if they run
        self.paths: dict[str, dict[str, str]] = defaultdict(dict)  # of each module's children, by name
        for path in filter(None, planned):
            parent, _, name = path.rpartition(".")
            self.paths[parent][name] = path
        self._visit(part, planned[part])
        for path, new in self.swaps.items():
            for other, old in planned.items():
                if old is planned[path] and self.swaps.get(other) is not new:
                    raise _error(f"{path!r} was replaced", f"It was the same module as {other!r}")
                if old is not planned[path] and self.swaps.get(other, old) is new:
                    raise _error(f"{path!r} was replaced", f"It is now the same module as {other!r}")

    def _visit(self, path: str, module: nn.Module) -> None:
        if not is_built(module):
            return
        if module is self.planned[path] and our_forward(module) is None and module not in self.wrapped:
            if "forward" not in vars(module):
                self.bare.setdefault(path, module)
            elif module in self.ran and (not self.is_copy or isinstance(module.forward, MethodType)):
                raise _error(f"The forward of {path or '(model)'!r} was replaced")
        children = children_of(module)
        for name, own in self.paths[path].items():
            old = self.planned[own]
            new = _inside_wrappers(children.get(name), old)
            is_dropped = (
                new is not old
                and (new is None or type(new) is nn.Identity)
                and not isinstance(old, DropoutBase)
                and self._can_be_skipped(old)
            )
            if new is not old and self._was_used(own) and not is_dropped:
                _check_swap(own, old, new)
                self.swaps[own] = new
            if new is old or own in self.swaps:
                self._visit(own, new)
        for name, new in children.items():
            if name not in self.paths[path] and new is not None and not isinstance(new, Observers):
                own = f"{path}.{name}".lstrip(".")
                if isinstance(module, nn.Sequential) and self.planned[path] in self.ran:
                    raise added_error(own)
                if next(new.parameters(), None) is None and our_forward(new) is None:
                    self.new_functions[ADDED + own] = new
                known = {id(x) for each in self.planned.values() for x in each.parameters(False)}
                self.added.update({id(x): own for x in new.parameters() if id(x) not in known})

    def _can_be_skipped(self, module: nn.Module) -> bool:
        """Return whether no layer follows the module or has taken it in, as with a head that is cut off."""
        members, plan = set(module.modules()), self.plan
        inside = {path for path, each in self.planned.items() if each in members}
        layers = [
            plan.sites[site.folded_into]
            for site in plan.sites
            if site.module in inside and site.folded_into is not None
        ]
        nodes = (
            []
            if plan.graph is None
            else plan.graph.descendants(each for each in plan.graph.nodes if each.module in inside)
        )
        later = [node.module for node in nodes if node.op.weighted]
        return inside.issuperset([*later, *(layer.module for layer in layers)])

    def _was_used(self, path: str) -> bool:
        return any(each in self.ran for own, each in self.planned.items() if f"{own}.".startswith(f"{path}."))


def _inside_wrappers(new: Any, old: nn.Module) -> Any:
    """Look through torch's own wrappers, as for compiling or checkpointing, which only call what they hold."""
    inner = new
    while inner is not old and type(inner).__module__.startswith("torch.") and len(children_of(inner)) == 1:
        (inner,) = children_of(inner).values()
    return inner if inner is old else new


def _check_swap(path: str, old: nn.Module, new: nn.Module | None) -> None:
    if isinstance(old, BatchNormBase) and (new is None or isinstance(new, nn.Identity)):
        raise _error(f"The BatchNorm {path!r} was removed", "A prepared model folds it already, and needs no fuse()")
    if new is None:
        raise _error(f"{path!r} was removed")
    are_idle = all(isinstance(each, DropoutBase) or type(each) is nn.Identity for each in (old, new))  # in eval mode
    if not are_idle and _description(old) != _description(new):
        raise _error(f"{path!r} was replaced", f"It was {_shown(old)}, and is {_shown(new)}")


def replaced_paths(old: Mapping[str, nn.Module], new: Mapping[str, nn.Module]) -> set[str]:
    """Return the paths that now hold a module of another kind, or with other settings."""
    return {path for path in old.keys() & new.keys() if _description(old[path]) != _description(new[path])}


def _description(module: nn.Module) -> tuple[Any, ...]:
    """Return what two modules must have in common to make the same calls."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    shapes = {name: x.shape for name, x in tensors if name != "num_batches_tracked"}
    if isinstance(module, BatchNormBase):  # SyncBatchNorm is one too. A subclass may hold an activation
        return type(module).__module__.startswith("torch."), shapes
    settings = {
        name: repr(each)
        for name, each in vars(module).items()
        if isinstance(each, _SETTINGS) and not name.startswith("_") and name not in _FREE
    }
    return type(module), shapes, settings


def _shown(module: nn.Module) -> str:
    return f"{type(module).__name__}({module.extra_repr()})"


def retyped_error(path: str) -> PlanError:
    return _error(f"The class of {path!r} was changed")


def added_error(path: str) -> PlanError:
    return _error(f"{path!r} was added")


def _error(change: str, detail: str = "") -> PlanError:
    return PlanError(
        f"{change} after prepare(), so the plan no longer fits the model. {detail + '. ' if detail else ''}"
        "Call bitwright.prepare() again, which keeps the ranges that still apply."
    )
