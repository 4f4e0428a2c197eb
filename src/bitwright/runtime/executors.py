"""Run a plan's sites op by op. `Reference` is the specification of a prepared model, under plain autograd."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import PlanError
from ..formats import straight_through
from ..graph.inputs import tensors_in
from ..graph.ops import Call, as_rectifier, per_axis
from ..kernels.convolution import Geometry, stem
from ..kernels.weights import round_bias
from ..plan.folding import FoldStep, fold_weights, widened
from ..plan.plan import Plan, Quantizer, Site, Weights
from ..saved_tensors import Coded
from ..torch_internals import version, view_base
from .guard import Guard
from .observers import Observers, StepQParams

Codes = Sequence[tuple[Tensor, Coded]]  # operands that autograd may keep as bytes


class LayerWeights(NamedTuple):
    """One layer's weight and bias in one forward."""

    folded: Tensor  # before rounding; gradients lead from these two to the parameters
    folded_bias: Tensor | None
    rounded: Tensor  # detached
    rounded_bias: Tensor | None
    qparams: Tensor  # for the weight with its output channels first
    bias_scale: Tensor | None  # one for each set of qparams


class Callbacks(NamedTuple):
    """Ways to look into a forward. A tensor that `activation` or `after` returns replaces the one that it was shown."""

    # (site, call, operands before rounding)
    before: Callable[[Site, Call, list[Any]], None] | None = None
    # (site, quantizer, x, x rounded), once for each reader. An input's own quantizer has no site.
    activation: Callable[[Site | None, Quantizer, Tensor, Tensor], Tensor | None] | None = None
    # (site, call, operands after rounding, weights, result). A float forward rounds nothing, and has no weights.
    after: Callable[[Site, Call, list[Any], LayerWeights | None, Any], Tensor | None] | None = None


NO_CALLBACKS = Callbacks()


class Executor:
    """Runs every call in float. It is also the interface that `ForwardPass` drives."""

    folds = False  # whether a frozen BatchNorm is applied in the weights before it
    modules: Mapping[str, Any]  # by path, if it does

    def __init__(self, live: bool = False, callbacks: Callbacks = NO_CALLBACKS) -> None:
        self.live = live  # whether a BatchNorm in train mode uses the batch's statistics
        self.callbacks = callbacks
        self.compiling = torch.compiler.is_compiling()
        self.guard = Guard(self.compiling)

    def run(self, site: Site, call: Call) -> Any:
        before, activation, after = self.callbacks
        if before is None and activation is None and after is None:
            return call.run()
        operands = chip_operands(site, call)
        if before is not None:
            before(site, call, operands)
        if activation is not None:
            for position, quantizer in site.inputs:
                self.quantize(operands[position], quantizer, site)
            if site.rewrite is not None:  # only for the tensors inside it
                _run_rewrite(site, call, operands[0], lambda x, quantizer: self.quantize(x, quantizer, site))
        result = call.run()
        if after is not None and (replaced := after(site, call, operands, None, result)) is not None:
            result = replaced
        return result if site.output is None else self.quantize(result, site.output, site)

    def quantize(self, x: Tensor, quantizer: Quantizer, site: Site | None = None) -> Tensor:
        return self._shown(site, quantizer, x, x)

    def smoothing(self, quantizer: Quantizer, observers: Observers) -> Tensor | None:
        """Return the factors by which a layer's input channels are divided, and its weights multiplied."""
        return observers.smoothing_factors(quantizer)

    def embedded(self, path: str, rows: Tensor, args: Sequence[Any]) -> Tensor:
        """Return the rows that `F.embedding(*args)` has looked up, as its stored table gives them."""
        return rows

    def _shown(self, site: Site | None, quantizer: Quantizer, x: Tensor, rounded: Tensor) -> Tensor:
        callback = self.callbacks.activation
        replaced = None if callback is None else callback(site, quantizer, x, rounded)
        return rounded if replaced is None else replaced

    def for_checkpoint(self) -> "Executor":
        """Return the executor for a checkpointed segment. It must act the same when the segment recomputes alone."""
        return self

    def for_recompute(self) -> "Executor":
        """Return the executor for that second run."""
        return self

    def flush(self) -> None:
        """Finish deferred work, because something unplanned is about to run."""

    def expose(self, arguments: Sequence[Any], untracked: bool) -> None:
        """Note that unplanned code has got hold of these. If `untracked`, it may change them without a trace."""

    def finish(self) -> None:
        """End the forward."""


def chip_operands(site: Site, call: Call) -> list[Any]:
    """Return the call's operands as the chip's layer gets them, before rounding."""
    operands = call.operands()
    if site.rewrite is not None and site.rewrite.relu_first:
        operands[0] = operands[0].relu()
    if site.weights is not None and site.weights.input_scales is not None:
        operands[0] = operands[0] / channel_factors(site.weights.input_scales, operands[0])
    for position, quantizer in site.inputs:
        if quantizer.factor != 1:
            operands[position] = operands[position] * quantizer.factor
    return operands


def channel_factors(factors: tuple[float, ...], x: Tensor) -> Tensor:
    # Filled on the device: a copy from the host would wait for it.
    return torch.stack([x.new_full([1] * (x.dim() - 2), factor) for factor in factors])


def _run_rewrite(
    site: Site, call: Call, x: Tensor, rounding: Callable[[Tensor, Quantizer], Tensor], **arguments: Any
) -> Tensor:
    def round_step(step: int, y: Tensor) -> Tensor:
        # On a larger image than the example, a rewrite can have more steps than were planned.
        return rounding(y, site.inner[step]) if step < len(site.inner) else y

    assert site.rewrite is not None
    source = widened(x.detach())
    y = site.rewrite.run(round_step, call.arguments() | arguments, source)
    return y.clone() if view_base(y) is view_base(source) else y  # the model may write into it


def round_weights(spec: Weights, weight: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> LayerWeights:
    """Round a folded weight and bias. The bias counts in the input's scale times the weight's."""
    fmt, channels = spec.format, spec.channels
    # Memory that NumPy has seen can no longer be resized, which is how FSDP2 frees a parameter.
    rows = channels.outputs_first(weight.detach().clone() if weight.is_cpu and weight.is_leaf else weight.detach())
    if bias is None or input_scale is None:
        qparams, rounded_bias, bias_scale = fmt.weight_qparams(rows, channels.groups), None, None
    else:
        qparams = fmt.weight_qparams(rows, channels.groups, bias.detach().abs() / input_scale)
        bias_scale = (fmt.scale(qparams) * input_scale).reshape(-1)
        rounded_bias = round_bias(bias.detach().reshape(bias_scale.shape[0], -1), bias_scale[:, None]).reshape(-1)
    rounded = channels.outputs_first(fmt.round(rows, qparams))
    return LayerWeights(weight, bias, rounded, rounded_bias, qparams, bias_scale)


class Step(NamedTuple):
    """What the executors of one quantized forward share."""

    plan: Plan
    modules: Mapping[str, Any]  # by path
    qparams: StepQParams
    live: bool
    whole: bool  # whether the model itself was called, and not a part of it
    recomputing: bool = False  # whether this is a checkpointed segment's second run


@dataclass(slots=True)
class SharedActivation:
    """A rounded tensor, kept until its last reader has taken it."""

    source: Tensor  # what the readers have; the same as `rounded` if its producer rounded it
    version: int
    rounded: Tensor
    coded: Coded | None
    readers: int
    twin: Tensor | None = None  # the same memory under another autograd output, for a second reader
    handover: Any = None  # through which a reader's backward can leave work to the producer's


class Reference(Executor):
    """Fake-quantizes each site's inputs and weights, then runs the op."""

    folds = True

    def __init__(self, step: Step, callbacks: Callbacks = NO_CALLBACKS, outer: "Reference | None" = None) -> None:
        """A checkpointed segment has the executor around it as `outer`."""
        super().__init__(step.live, callbacks)
        self.step, self.plan, self.qparams, self.outer = step, step.plan, step.qparams, outer
        self.modules = step.modules
        self.shared: dict[int, SharedActivation] = {} if outer is None else outer.shared  # by quantizer row
        self.awaiting_norm: dict[int, tuple[Tensor, Tensor]] = {}  # by site index

    def for_checkpoint(self) -> "Reference":
        return Reference(self.step, outer=self)

    def for_recompute(self) -> "Reference":
        return Reference(self.step._replace(qparams=self.qparams.for_recompute(), recomputing=True)).for_checkpoint()

    def finish(self) -> None:
        self.shared.clear()
        self.awaiting_norm.clear()

    def expose(self, arguments: Sequence[Any], untracked: bool) -> None:
        for shared in self.shared.values():
            if any(x is shared.source for x in arguments):
                shared.twin = None  # hooks and `retain_grad` must see the whole gradient
                if untracked or (not self.compiling and shared.rounded.is_inference()):
                    shared.version = -1

    def run(self, site: Site, call: Call) -> Any:
        if call.op.name == "clamp" and site.op.clamps and call.operands()[0].requires_grad:
            call = as_rectifier(call)
        if site.folded_into is not None:
            result = self._run_folded(site, self.plan.sites[site.folded_into], call)
        elif site.only_observes:
            for position, quantizer in site.inputs:
                self.quantize(chip_operands(site, call)[position], quantizer, site)
            result = call.run()
        elif site.inputs:
            result = self._run_on_rounded(site, call)
        elif site.output is not None and call.in_place:  # a clamp, which may save its input for backward
            result = call.run_on([call.operands()[0].clone()])
        else:
            result = call.run()
        if site.output is not None:
            result = self.quantize(result, site.output, site)
        return call.operands()[0].copy_(result) if call.in_place and (site.inputs or site.output) else result

    def quantize(self, x: Tensor, quantizer: Quantizer, site: Site | None = None) -> Tensor:
        return self._shown(site, quantizer, x, self.quantize_shared(x, quantizer)[0])

    def embedded(self, path: str, rows: Tensor, args: Sequence[Any]) -> Tensor:
        # Each row has its own scale, so rounding those that are looked up equals rounding the table.
        fmt, flat = self.plan.embeddings[path], widened(rows.detach()).reshape(-1, rows.shape[-1])
        if not rows.numel():
            return rows
        return straight_through(rows, fmt.round(flat, fmt.weight_qparams(flat, 1)).to(rows.dtype).view(rows.shape))

    def quantize_shared(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        """Return x rounded, and its codes if any were made. The readers of one tensor share the work."""
        shared = self.shared.get(quantizer.row)
        if shared is not None:
            shared.readers -= 1
            if not shared.readers:
                del self.shared[quantizer.row]
            if shared.source is x and shared.version == version(x) and (self.outer is None or shared.rounded is x):
                if self.outer is not None:
                    # The second run will round here and may save a mask, so this one must save the same.
                    shared.twin = None
                    return self.qparams.fake_quantize(x, quantizer, observes=False), None
                rounded, shared.twin = shared.rounded if shared.twin is None else shared.twin, None
                return rounded, shared.coded
        rounded, coded = self.fake_quantize(x, quantizer)
        if shared is None and self.outer is None and (readers := self.plan.readers[quantizer.row]) > 1:
            self.shared[quantizer.row] = SharedActivation(x, version(x), rounded, coded, readers - 1)
        return rounded, coded

    def fake_quantize(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        return self.qparams.fake_quantize(x, quantizer), None

    def run_op(self, call: Call, operands: Sequence[Any], codes: Codes) -> Any:
        return call.run_on(operands)

    def _run_on_rounded(self, site: Site, call: Call) -> Any:
        operands, codes, weights = chip_operands(site, call), [], None
        if self.callbacks.before is not None:
            self.callbacks.before(site, call, operands.copy())
        for position, quantizer in site.inputs:
            if site.op.aliases and quantizer.row in self.shared:
                self.shared[quantizer.row].twin = None  # autograd forbids writing through a view of it
            rounded, coded = self.quantize_shared(operands[position], quantizer)
            operands[position] = self._shown(site, quantizer, operands[position], rounded)
            if quantizer.factor != 1:  # the op applies it again
                operands[position] = operands[position] / quantizer.factor
            elif coded is not None:
                codes.append((rounded, coded))
        if site.weights is not None:
            weights = self.layer_weights(site, call, operands[0])
            result = self.run_layer(site, call, operands[0], weights, codes)
        elif site.rewrite is not None:
            result = self._run_rewritten(site, call, operands, codes)
        elif site.op.name == "interpolate" and site.index < self.plan.last_weighted and _is_nearest(call):
            with torch.autocast(
                operands[0].device.type, enabled=False
            ):  # which would widen values that are only copied
                result = self.run_op(call, operands, codes)
        else:
            result = self.run_op(call, operands, codes)
        if site.op.aliases and operands[0] is not (x := call.operands()[0]):
            self.guard.link(x, tensors_in(result), site)
        after = self.callbacks.after
        if after is not None and (replaced := after(site, call, operands, weights, result)) is not None:
            result = replaced
        return self.hold_for_norm(site, result)

    def _run_rewritten(self, site: Site, call: Call, operands: list[Any], codes: Codes) -> Tensor:
        """Return the values of the chip's layers, with the gradient of the op that they stand for."""

        def rounding(y: Tensor, quantizer: Quantizer) -> Tensor:
            return self._shown(site, quantizer, y, self.qparams.round(y, quantizer))

        x, derivative, first = operands[0], site.op.derivative, site.inputs[0][1]
        value = _run_rewrite(site, call, x, rounding, input_scale=first.format.scale(self.qparams.of(first))).to(
            x.dtype
        )
        if derivative is None:
            result = self.run_op(call, operands, codes)
            return straight_through(result, value.reshape(result.shape).to(result.dtype))
        if not (x.requires_grad and torch.is_grad_enabled()):
            return value
        return straight_through(x * derivative(call.arguments(), widened(x.detach())).to(x.dtype), value)

    # Layers and their BatchNorms.

    def has_live_norm(self, spec: Weights) -> bool:
        return self.live and spec.fold.norm is not None and self.modules[spec.fold.norm].training

    def layer_weights(self, site: Site, call: Call, x: Tensor) -> LayerWeights:
        """Fold and round the layer's weight and bias. A live BatchNorm stays a separate op."""
        spec, arguments, quantizer = site.weights, call.arguments(), site.inputs[0][1]
        assert spec is not None
        vectors, is_live = spec.fold.bound(self.modules, arguments["weight"].device), self.has_live_norm(spec)
        scales = None if spec.input_scales is None else channel_factors(spec.input_scales, x)
        weight, bias = fold_weights(
            arguments["weight"], arguments["bias"], spec.channels, None if is_live else vectors, scales
        )
        if not is_live:
            input_scale = None if bias is None else quantizer.format.scale(self.qparams.of(quantizer))
            return round_weights(spec, weight, bias, input_scale)
        assert vectors is not None
        # Round as the chip will, with the running statistics. Then unfold, so that BatchNorm sees the usual scale.
        factors = spec.channels.per_output(vectors(None)[0].detach(), weight)
        if self.step.recomputing:
            factors = self.qparams.norm_factors.get(site.index, factors)
        elif self.outer is not None:
            self.qparams.norm_factors[site.index] = factors
        found = round_weights(spec, weight.detach() * factors, None, None)
        # A channel that rounds to nothing keeps its float weights, or its small gamma would never get a gradient.
        rounded = torch.where(spec.channels.any_per_output(found.rounded), found.rounded / factors, weight.detach())
        return LayerWeights(weight, bias, rounded, None, found.qparams, None)

    def run_layer(self, site: Site, call: Call, x: Tensor, weights: LayerWeights, codes: Codes) -> Tensor:
        weight, bias = with_gradients(weights, call)
        y = self.run_op(call, [x, weight, None], codes)
        if call.kind == "conv" and y.dim() == 4 == weight.dim() and not isinstance(call.positional()[4], str):
            # The fused path's own kernel adds up in another order, which would move a few values to the next level.
            own = stem(x.detach(), weight.detach().to(y.dtype), geometry_of(2, *call.positional()[3:]))
            y = y if own is None else straight_through(y, own)
        if bias is None:
            return y
        # Added apart, in float32, so that the sum does not depend on the convolution's algorithm.
        return (y + (bias if site.op.name == "linear" else bias.reshape(-1, *[1] * (weight.dim() - 2)))).to(y.dtype)

    def hold_for_norm(self, site: Site, y: Tensor) -> Tensor:
        """If y already has a BatchNorm applied, return a view of it that only that BatchNorm may read."""
        spec = site.weights
        if spec is None or not spec.fold.steps or self.outer is not None or not self.step.whole:
            return y
        if self.has_live_norm(spec):
            return y
        view = y.view_as(y)
        self.awaiting_norm[site.index] = (view, y)
        self.guard.forbid(view, site)
        return view

    def _run_folded(self, site: Site, layer: Site, call: Call) -> Tensor:
        """Skip a call that the layer before it has applied already."""
        spec = layer.weights
        assert spec is not None
        step = next(each for each in spec.fold.steps if each.call == site.call)
        if call.arguments()["training"] if step.is_norm_module else self.has_live_norm(spec):
            if not step.is_norm_module or not self.step.recomputing:
                return call.run()
            # The statistics decide how weights round, so a batch must not count twice.
            x, mean, variance = call.positional()[:3]
            return call.run_on([x, mean.clone(), variance.clone()])
        if step.constants and not self.compiling:
            _check_constants(site, step, call, self.modules)
        x, owner = call.operands()[step.position], self.outer or self
        if call.in_place and step.position:  # the branch that is written into is not this one
            owner.guard.allow(x)
            x = call.operands()[0].copy_(x)
        if step is not spec.fold.steps[-1]:
            return x
        view, y = owner.awaiting_norm.pop(layer.index, (None, None))
        if x is view and y is not None and self.outer is None and not call.in_place:
            return y
        owner.guard.allow(x if view is None else view)
        return x


_checked: "weakref.WeakSet[Site]" = weakref.WeakSet()


def _check_constants(site: Site, step: FoldStep, call: Call, modules: Mapping[str, Any]) -> None:
    """Refuse a call that has other constants than were folded. On a GPU that would wait, so it is done only once."""
    if step.op == "batch_norm":
        given = [call.arguments()[name] for name in ("running_mean", "running_var", "weight", "bias", "eps")]
    else:
        given = [call.operands()[1 - step.position]]
    if site in _checked and any(x.is_cuda for x in tensors_in(given)):
        return
    with torch.no_grad():
        for actual, folded in zip(given, step.values(modules, call.operands()[step.position].device), strict=True):
            if isinstance(actual, Tensor) and isinstance(folded, Tensor):
                error = (actual.reshape(-1).to(folded) - folded).norm()
                differs = bool(error > max(1e-4, 8 * torch.finfo(actual.dtype).eps) * folded.norm())
            else:
                differs = type(actual) is not type(folded) or actual != folded
            if differs:
                raise PlanError(
                    f"The constant of {site.label} is folded into the layer before it, and this forward computes "
                    "another than the example's did. Prepare the model again, or keep the module in float with "
                    f"overrides={{{site.module!r}: None}}."
                )
    _checked.add(site)


def _is_nearest(call: Call) -> bool:
    return call.arguments()["mode"] in ("nearest", "nearest-exact")


def geometry_of(axes: int, stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    if not (
        type(stride) is type(padding) is type(dilation) is tuple
        and len(stride) == len(padding) == len(dilation) == axes
    ):
        stride, padding, dilation = per_axis(stride, axes), per_axis(padding, axes), per_axis(dilation, axes)
    return Geometry(stride, padding, dilation, False, (0,) * axes, groups)


def with_gradients(weights: LayerWeights, call: Call) -> tuple[Tensor, Tensor | None]:
    """Return the rounded weight, in the call's own type, and bias, with straight-through gradients."""
    bias = weights.folded_bias
    if bias is not None and weights.rounded_bias is not None:
        bias = straight_through(bias, weights.rounded_bias)
    return straight_through(weights.folded, weights.rounded).to(call.arguments()["weight"].dtype), bias
