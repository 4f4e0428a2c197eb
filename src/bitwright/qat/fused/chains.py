"""The executor that runs a planned chain as one convolution, one kernel and one autograd node.

The model still makes its calls one by one. The convolution runs at once, and its tensor is handed on unfinished while
the calls that follow are only noted. The chain's last call finishes it in place. So does any call that the plan did
not expect, before it runs, so only one chain is ever open.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...capture.ops import Call, per_axis
from ...errors import PlanError
from ...formats import Format
from ...kernels.epilogue import epilogue_into
from ...kernels.gates import empty_gate
from ...kernels.layout import dense, is_dense, laid_out_like, memory_order, same_order
from ...store import Coded, foreign_hooks
from ...torch_internals import cudnn_settings, cudnn_shortcut, version, view_base
from ..executors import Context, Held, inputs_of
from ..plan import Quantizer, Site, Stage
from ..slopes import ceiling_of
from .coding import KERNEL_TYPES, Coding
from .functions import Chain, Geometry, Recipe, connect_eagerly
from .tables import Tables
from .weights import Rounded, WeightBatch, WeightLayout

_SHORTCUTS: dict[Any, Any] = {}
_MOST_SHORTCUTS = 4096
_NO_LAYER = Rounded(None, None, None, None)


class _Open:
    """A chain so far."""

    numbers = _NO_LAYER
    geometry: Geometry | None = None
    axis = -1  # of the channels, if there is a bias
    coded: Coded | None = None  # the layer's input
    residual: Tensor | None = None
    sum_row = -1
    slope: float | None = None  # of a ReLU, below zero
    ceiling: float | None = None
    tabled = False

    def __init__(self, site: Site, x: Tensor, source: Tensor, handle: Tensor) -> None:
        self.site = site  # the last one noted
        self.x, self.source = x, source  # the input of the chain, and of its kernel
        self.handle = handle  # what the model holds, and where the result goes


class Chaining(Coding):
    """An unfinished tensor has no place in the autograd graph yet, so it must not enter a checkpoint or a custom
    autograd function. Only a forward with gradients shows where those begin. So the first one in each mode is a
    `rehearsal`, which finishes every call at once, and cuts the chains that would have been open there."""

    def __init__(
        self, context: Context, fmt: Format, constants: dict[str, Tensor], layout: WeightLayout, rehearsal: bool
    ) -> None:
        super().__init__(context, fmt, constants)
        self.layout, self.rehearsal = layout, rehearsal
        self.open: _Open | None = None
        self.would_be_open: Site | None = None
        self.batch: WeightBatch | None = None
        self.tables: dict[tuple[int, torch.dtype], Tables] = {}
        self.grad = torch.is_grad_enabled()
        self.hooks = None if self.tracing else foreign_hooks()
        self.cudnn = None if self.tracing else cudnn_settings()

    def settle(self) -> None:
        chain, self.open = self.open, None
        site, self.would_be_open = self.would_be_open if chain is None else chain.site, None
        if site is None:
            return
        if self.grad and not self.tracing and (not torch.is_grad_enabled() or foreign_hooks() != self.hooks):
            site.then = None
            if chain is not None:
                raise PlanError(
                    f"A checkpoint or a custom autograd function now begins right after {site.label}, where none did "
                    "in the first training step. The plan has been changed to allow for it: run the step again."
                )
        if chain is not None:
            self._finish(chain, None, True)

    def finish(self) -> None:
        self.settle()
        if self.windows.seen is not None:
            for tables in self.tables.values():
                tables.measure(self.windows.seen)
        super().finish()

    def run(self, site: Site, call: Call) -> Any:
        chain = self.open
        if chain is not None and chain.site.then is site and (result := self._extend(chain, site, call)) is not None:
            return result
        if chain is not None or self.rehearsal:
            self.settle()
        result = None
        if site.stage is Stage.WEIGHTED:
            result = self._begin(site, call)
        elif site.stage is Stage.SUM or site.stage is Stage.ACTIVATION:
            result = self._without_weights(site, call)
        if self.rehearsal and site.then is not None:
            self.would_be_open = site
        return super().run(site, call) if result is None else result

    def _begin(self, site: Site, call: Call) -> Tensor | None:
        spec, (x, weight, bias, *sides) = site.weights, call.positional()
        assert spec is not None
        grad = torch.is_grad_enabled()
        if x.dtype not in KERNEL_TYPES or (sides and x.dim() != len(spec.shape)) or grad != self.grad:
            return None
        x, coded = self.take(x if spec.gain is None else inputs_of(site, call)[0], site.inputs[0][1])
        if grad and coded is None:  # it was rounded while gradients were off
            return self.run_weighted(site, call, x, [])
        device = "cuda" if x.is_cuda else x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        live, numbers = self.live and self.is_live(spec), None
        if spec.slot >= 0 and not live:
            if self.batch is None:
                self.batch = WeightBatch(self.layout, self.constants, self.format.unit(self.z), dtype)
            numbers = self.batch.get(spec.slot, weight, bias, dtype)
        if numbers is None:
            levels, bias = self.rounded_weights(site, call, x)
            numbers = Rounded(levels.detach().to(dtype), None if bias is None else bias.detach(), levels, bias)
        if x.dtype != dtype:
            x = x.to(dtype)
        geometry = _geometry(len(spec.shape) - 2, *sides) if sides else None
        if geometry is None:
            y = F.linear(x.detach(), numbers.levels).detach()
        else:
            y = self._convolve(x.detach(), numbers.levels, geometry, device == "cuda" and dtype != torch.float32)
        chain = _Open(site, x, y, y)
        chain.numbers, chain.geometry, chain.coded = numbers, geometry, coded
        if numbers.rounded_bias is not None:
            chain.axis = y.dim() - 1 if geometry is None else 1
        if site.then is None or live or self.rehearsal:
            y = self._finish(chain, None if live or site.then else site.output, False)
            return y if live else self.until_normalized(site, y)
        self.open = chain
        if spec.norm is not None:
            self.guard.forbid(y, site)
        return y

    def _convolve(self, x: Tensor, levels: Tensor, geometry: Geometry, half_on_gpu: bool) -> Tensor:
        shortcut = None
        if half_on_gpu and not self.tracing:
            key = (x.shape, x.stride(), x.dtype, levels.shape, levels.stride(), geometry, self.cudnn)
            if key not in _SHORTCUTS:
                if len(_SHORTCUTS) > _MOST_SHORTCUTS:
                    _SHORTCUTS.clear()
                _SHORTCUTS[key] = cudnn_shortcut(x, levels, *geometry)
            shortcut = _SHORTCUTS.get(key)
        return torch.convolution(x, levels, None, *geometry) if shortcut is None else shortcut(x, levels)

    def _extend(self, chain: _Open, site: Site, call: Call) -> Tensor | None:
        """Note the call in the open chain. None if it is not the call that was planned after all."""
        operands = call.operands()
        position = 0 if operands[0] is chain.handle else len(operands) - 1
        if operands[position] is not chain.handle:
            return None
        in_place = call.in_place
        if site.stage is Stage.SUM and not self._join(chain, site, operands, position, in_place):
            return None
        if site.stage is Stage.ACTIVATION:
            _activate(chain, site, call)
        if position or not in_place:
            if site.stage is not Stage.NORM:
                self.guard.forbid(chain.handle, chain.site)
            chain.handle = operands[0] if in_place else chain.source.clone() if self.tracing else chain.source.detach()
        chain.site = site
        if site.then is not None:
            return chain.handle
        self.open = None
        return self._finish(chain, site.output, in_place)

    def _join(self, chain: _Open, site: Site, operands: list[Any], position: int, in_place: bool) -> bool:
        other, source = operands[1 - position], chain.source
        if other.shape != source.shape or other.dtype != source.dtype:
            return False
        if in_place and position == 1 and not (self._is_writable(other) and same_order(other, source)):
            return False
        chain.residual = laid_out_like(self.take(other, site.inputs[1 - position][1])[0], source)
        chain.sum_row = site.inputs[position][1].row
        return True

    def _without_weights(self, site: Site, call: Call) -> Tensor | None:
        """A sum or an activation by itself is still one kernel."""
        operands = call.operands()
        if operands[0].dtype not in KERNEL_TYPES or operands[-1].dtype != operands[0].dtype:
            return None
        position = 0
        if site.stage is Stage.SUM:
            # The kernel rounds and measures one operand, which should be one that has not been through that yet.
            position = int(site.inputs[0][1] in self.held)
            if site.inputs[position][1] in self.held:
                return None
        source = dense(operands[position])
        direct = call.in_place and self._is_writable(operands[0]) and same_order(operands[0], source)
        chain = _Open(site, source, source, operands[0] if direct else torch.empty_like(source))
        if site.stage is Stage.ACTIVATION:
            _activate(chain, site, call)
        elif not self._join(chain, site, operands, position, False):
            return None
        result = self._finish(chain, site.output, direct)
        return operands[0].copy_(result) if call.in_place and not direct else result

    def _finish(self, chain: _Open, output: Quantizer | None, in_place: bool) -> Tensor:
        """A traced result is a new tensor, and is copied into the handle only if the model expects it `in_place`."""
        source, site, slope, numbers, grad = (
            chain.source,
            chain.site,
            chain.slope,
            chain.numbers,
            torch.is_grad_enabled(),
        )
        tables, table_row, quantizer, measures = None, 0, output, True
        if chain.tabled:
            tables, table_row = self._tables_for(site, source.dtype)
            quantizer = site.inputs[0][1]
            measures = quantizer not in self.held
        masks_in_codes = quantizer is not None and (chain.tabled or (slope == 0 and not self.clips))
        clips = self.clips and (quantizer is not None or chain.residual is not None)
        gated = slope is not None or chain.tabled or clips
        codes = gate = None
        if grad and (masks_in_codes or (output is not None and output.kept)):
            codes = torch.empty_like(source, dtype=torch.uint8)
        if grad and (clips or (gated and not masks_in_codes)):
            gate = empty_gate(source)
        out: Any = source if self.tracing else chain.handle
        if gated or quantizer is not None or chain.residual is not None or chain.axis >= 0:
            out = torch.empty_like(source) if self.tracing else out
            epilogue_into(
                out,
                codes,
                gate,
                self.windows.seen,
                source,
                numbers.rounded_bias,
                chain.residual,
                self.z,
                None if tables is None else tables.values,
                chain.axis,
                chain.sum_row,
                -1 if quantizer is None else quantizer.row,
                table_row,
                measures,
                slope,
                chain.ceiling,
            )

        wants_twin = grad and gated and not self.tracing and output is not None and output.readers > 1
        input_codes, input_tables, input_row = chain.coded or (None, None, 0)
        recipe = Recipe(
            self.tracing,
            wants_twin,
            None if tables is None else tables.slopes,
            table_row,
            slope or 0.0,
            [] if gate is None else memory_order(source),
            clips and chain.residual is not None,
            chain.axis,
            chain.geometry,
            input_tables,
            input_row,
            numbers.folds,
            numbers.first_channel,
        )
        kept = (codes if masks_in_codes else None, gate, input_codes, numbers.levels)
        if self.tracing and chain.residual is chain.x:  # Dynamo refuses one tensor as two inputs
            chain.residual = chain.x.view_as(chain.x)
        inputs = (chain.x, chain.residual, numbers.weight, numbers.bias, numbers.gamma, numbers.beta)
        connect = Chain.apply if self.tracing else connect_eagerly
        out, twin = connect(out, *inputs, kept, recipe), None
        if wants_twin:
            out, twin = out
        elif self.tracing and in_place:
            out = chain.handle.copy_(out)
        if output is not None and output.readers:
            coded = None
            if codes is not None and tables is not None:
                coded = Coded(codes, tables.values, table_row)
            elif codes is not None:
                coded = Coded(codes, self.levels, output.row + (self.rectified if slope == 0 else 0))
            self.held[output] = Held(out, version(out), out, coded, output.readers, twin)
        return out

    def _tables_for(self, site: Site, dtype: torch.dtype) -> tuple[Tables, int]:
        assert site.table is not None
        group, row = site.table
        if (group, dtype) not in self.tables:
            levels = self.levels[self.rectified :] if site.rule.rectifies else self.levels
            self.tables[group, dtype] = Tables(
                site, self.format, self.constants[f"table_rows{group}"], levels, self.z, dtype
            )
        return self.tables[group, dtype], row

    def _is_writable(self, x: Tensor) -> bool:
        """Whether a kernel may put a result straight into x. A traced one is copied there."""
        return self.tracing or (view_base(x) is x and is_dense(x) and not (x.requires_grad and x.is_leaf))


def _activate(chain: _Open, site: Site, call: Call) -> None:
    chain.tabled = site.table is not None
    if chain.tabled:
        if site.arguments and _has_changed(site.arguments, call.arguments()):
            raise PlanError(
                f"The bounds or slope of {site.label} have changed since prepare(). To vary them, pass fuse=False."
            )
        chain.slope = 0.0 if site.rule.rectifies else None
    elif site.kind == "leaky_relu":
        chain.slope = float(call.arguments()["negative_slope"])
    else:
        chain.slope, chain.ceiling = 0.0, ceiling_of(call.arguments()) if site.kind == "relu6" else None


def _has_changed(planned: dict[str, Any], given: dict[str, Any]) -> bool:
    return any(given.get(name) != value for name, value in planned.items())


def _geometry(axes: int, stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    if not (
        type(stride) is type(padding) is type(dilation) is tuple
        and len(stride) == len(padding) == len(dilation) == axes
    ):
        stride, padding, dilation = per_axis(stride, axes), per_axis(padding, axes), per_axis(dilation, axes)
    return Geometry(stride, padding, dilation, False, (0,) * axes, groups)
