"""Every name that a pickled model refers to, and the migration of pickles of version 1.

Version 2 holds the model, its settings, its ranges, and its trace as plain data. Beside the targets and `Preprocess`,
it names only the functions in `__all__`, which must stay importable from here. A model that was read from a file also
names the classes in `importers/modules.py`, `importers/ultralytics/classic.py` and `graph/signature.py`, and one
from `convert` those in `graph/rescaled.py` and `graph/stand_in.py`.

Version 1 holds the plan itself, under the names of the classes of that release. Those modules are made here, of
stand-ins that keep the pickled fields. The plan is translated, since there is no trace to make it from. These pickles
also name `nnie.lowering._evaluate`, the stepwise lowerings, `nnie.preprocess.Preprocess` and
`torch_internals._adjusted_replica`, which must stay where they are.
"""

import sys
from dataclasses import asdict
from functools import partial
from types import ModuleType
from typing import Any

from .console import remark
from .folded_copy import forward_without_norm
from .graph.intercept import InterceptedForward, intercepted_forward
from .graph.nodes import CallKey
from .graph.ops import OPS
from .importers.ultralytics.training import unfused
from .int8 import target as int8_target
from .nnie import released as nnie_release
from .plan.folding import Channels, Fold, FoldStep
from .plan.plan import Fusion, Link, Plan, Quantizer, ScaledInput, Schedule, Site, Weights, make_plan
from .plan.settings import SavedSettings, Settings
from .plan.target import Rewrite
from .runtime.graph_modules import copy_graph_module, reduce_graph_module
from .runtime.install import check_before_loading
from .runtime.observers import Observers, load_observers
from .runtime.prepared import PICKLE_VERSION, Runtime, new_runtime

__all__ = [
    "InterceptedForward",
    "OldFields",
    "OldPlan",
    "check_before_loading",
    "copy_graph_module",
    "forward_without_norm",
    "intercepted_forward",
    "load_observers",
    "new_runtime",
    "old_function",
    "reduce_graph_module",
    "unfused",
]


class OldFields:
    """The fields of an object whose class is gone."""

    def __getattr__(self, name: str) -> Any:  # for the type checker
        raise AttributeError(name)


def old_function(*args: Any) -> None:
    """Stand in for a function whose work the op table now does."""
    raise NotImplementedError


class OldPlan(OldFields):
    def migrated(self) -> tuple[Plan, dict[str, Any]]:
        """Return the plan in today's form, without a graph, and the modules that it names."""
        modules: dict[str, Any] = {}
        formats = list(self.formats.values())
        quantizers = [_quantizer(each, formats, modules) for each in self.quantizers]
        index: dict[Any, Any] = {None: None, **{site: place for place, site in enumerate(self.sites)}}
        calls = {
            site: CallKey(group.module, group.kind, number)
            for group in self.slots
            for number, site in enumerate(group.sites)
        }

        norms = {site.folded_into: calls[site] for site in self.sites}

        def quantizer(old: Any) -> Any:
            return old and quantizers[old.row]

        sites = [
            Site(
                index[old],
                calls[old],
                old.label,
                OPS[old.kind],
                old.arguments,
                tuple((position, quantizer(each)) for position, each in old.inputs),
                _rewrite(old),
                tuple(map(quantizer, old.inner)),
                _weights(old, norms.get(old), modules),
                index[old.folded_into],
                quantizer(old.result),
            )
            for old in self.sites
        ]
        fusions = tuple(
            old.stage and Fusion(Link(old.stage), index[old.then], quantizer(old.output), old.table, _place(old, self))
            for old in self.sites
        )
        groups = tuple(tuple(sites[index[old]] for old in group) for group in self.table_groups)
        batched = tuple(sites[index[old]] for old in self.batched)
        plan = make_plan(
            sites,
            quantizers,
            {(group.module, group.kind): len(group.sites) for group in self.slots},
            self.single_calls,
            graph=None,
            formats=tuple(formats),
            scaled_inputs=tuple(ScaledInput(old.argument, old.factors, quantizer(old.quantizer)) for old in self.gains),
            ends=frozenset(index[old] for old in self.sites if old.is_end),
            schedule=self.fused_format and Schedule(formats.index(self.fused_format), fusions, groups, batched),
            floats=tuple(self.floats),
            notes=tuple(self.notes),
            weighted_modules=frozenset(self.weighted_modules),
        )
        if any(nnie_release.is_outdated(site, quantizers[0].format) for site in sites):
            remark(
                "This model was pickled by bitwright 0.1, and rounds as that did, which is not quite as the chip does. "
                "To correct that, call prepare() on it again, with the same arguments."
            )
        return plan, modules


def _quantizer(old: Any, formats: list[Any], modules: dict[str, Any]) -> Quantizer:
    dropouts = []
    for module, p in old.dropouts:
        dropouts.append((f"dropout {len(modules)}", p))  # its path was not kept
        modules[dropouts[-1][0]] = module
    return Quantizer(
        old.row, old.name, old.format, formats.index(old.format), old.sources, old.is_output, tuple(dropouts)
    )


def _rewrite(site: Any) -> Rewrite | None:
    if (old := site.rule.rewrite) is None:
        return None
    if (old.run.func if isinstance(old.run, partial) else old.run) is old_function:
        return Rewrite.as_table(OPS[site.kind])
    return nnie_release.rewrite(old.run.args[0], old.inner, site.rule.rectifies)


def _weights(site: Any, norm: CallKey | None, modules: dict[str, Any]) -> Weights | None:
    if (old := site.weights) is None:
        return None
    for path, module in ((site.module, old.module), (old.norm_path, old.norm)):
        if module is not None:
            modules[path] = module
    fold = Fold(() if norm is None else (FoldStep(norm, "batch_norm"),))
    return Weights(old.format, old.channels, old.shape, fold, old.gain, old.module is not None)


def _place(site: Any, plan: OldPlan) -> int | None:
    return plan.batched.index(site) if site.weights and site.weights.slot >= 0 else None


class _OldRanges:
    """Becomes `Observers` as it is unpickled."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        unknown = asdict(SavedSettings({}, {}, [], [], []))  # until `_OldSimulation` has them
        tensors = old["_buffers"]["bounds"], old["_parameters"].get("stretch")
        flags = old["frozen"], old["training"], old["_known"], old["_complete"]
        observers = load_observers(old["names"], old["policy"], unknown, *tensors, *flags)
        _become(self, Observers, vars(observers))


class _OldSimulation:
    """Becomes a `Runtime` as it is unpickled."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        plan, observers, origin = old["plan"], old["ranges"], old["origin"]
        settings = {
            "target": plan.target,
            "overrides": plan.overrides,
            "preprocess": plan.preprocess,
            "batchnorm": "live" if plan.live_batchnorm else "frozen",
            "ranges": observers.rule,
            "fuse": old["weight_layout"] is not None,
            "folds_constants": False,
        }
        observers.settings = SavedSettings.of(Settings(**settings), [])
        state = {"modules": {}, "form": [plan.arity], "observers": observers, "pickled_trace": None}
        state |= {"teacher": origin and (origin.state, origin.result), "old_plan": plan}
        _become(self, Runtime, {}).__setstate__({"version": PICKLE_VERSION, "settings": settings, **state})


def _become(instance: Any, kind: type, attributes: dict[str, Any]) -> Any:
    """Change an object's class in place, since the pickle has already handed it to others."""
    instance.__class__ = kind
    vars(instance).update(attributes)
    return instance


_OLD_MODULES: dict[str, dict[str, Any]] = {
    "capture.intercept": {"_forward": intercepted_forward},
    "qat.fold": {"Channels": Channels},
    "qat.folded_copy": {"_forward_without_norm": forward_without_norm},
    "qat.fused": {},
    "qat.fused.weights": {"WeightLayout": OldFields},
    "qat.origin": {"Origin": OldFields},
    "qat.plan": {"Plan": OldPlan, "Stage": int}
    | dict.fromkeys(["Gain", "Quantizer", "Site", "Slot", "Weights"], OldFields),
    "qat.ranges": {"Ranges": _OldRanges},
    "qat.simulation": {"Simulation": _OldSimulation, "_copy_graph_module": copy_graph_module},
    "qat.slopes": dict.fromkeys(["hardsigmoid", "hardswish", "leaky_relu", "relu6", "silu"], old_function),
    "qat.target": dict.fromkeys(["Rewrite", "Rule"], OldFields),
    "qat.windows": {"Windows": OldFields},
}
for _name, _members in _OLD_MODULES.items():
    _module = sys.modules[f"bitwright.{_name}"] = ModuleType(f"bitwright.{_name}")
    vars(_module).update(_members)
vars(int8_target).update(_itself=old_function, _leaky_relu=old_function)
