"""The executor that runs a planned chain as one convolution and one kernel.

The model still makes its calls one by one. The convolution runs at once, and its tensor is handed on unfinished while
the calls that follow are only noted. The chain's last call finishes it in place. So does any call that the plan did
not expect, before it runs, so only one chain is ever open.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...capture.ops import Call, per_axis
from ...errors import PlanError
from ...kernels.epilogue import epilogue_into
from ...kernels.layout import dense, is_dense, laid_out_like, same_order
from ...store import Coded
from ...torch_internals import saved_tensor_hooks_active, version, view_base
from ..guard import Guard
from ..notes import Notes
from ..plan import Quantizer, Site, Stage
from ..windows import Windows
from .coding import KERNEL_TYPES, Coding
from .functions import Epilogue, Geometry, Weighted
from .tables import Tables
from .weights import Rounded, WeightBatch, WeightLayout


@dataclass
class _Chain:
    site: Site  # the last one noted
    source: Tensor
    handle: Tensor  # what the model holds, and where the result goes
    bias: Tensor | None = None
    axis: int = 1
    residual: Tensor | None = None
    sum_row: int = -1
    slope: float | None = None
    tabled: bool = False
    context: tuple[bool, bool] | None = None  # autograd's, when the residual joined


class Chaining(Coding):
    def __init__(
        self, windows: Windows, live: bool, constants: dict[str, Tensor], layout: WeightLayout, guard: Guard
    ) -> None:
        super().__init__(windows, live, constants)
        self.layout, self.guard = layout, guard
        self.open: _Chain | None = None
        self.batch: WeightBatch | None = None
        self.tables: dict[tuple[int, torch.dtype], Tables] = {}
        self.twins: Notes[list[Tensor]] = Notes()

    def settle(self) -> None:
        if (chain := self.open) is not None:
            self.open = None
            if chain.context is not None and chain.context != _autograd_context():
                raise PlanError(
                    f"A checkpoint or a custom autograd function starts between {chain.site.label} and its activation, "
                    "in training only. Move it, or use prepare(..., fuse=False)."
                )
            self._finish(chain, None, in_place=True)

    def finish(self) -> None:
        self.settle()
        if self.windows.seen is not None:
            for tables in self.tables.values():
                tables.measure(self.windows.seen)
        self.twins.clear()
        super().finish()

    def rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        result = super().rounded(x, quantizer)
        readers = self.twins.get(result)
        return readers.pop() if readers else result

    def run(self, site: Site, call: Call) -> Any:
        chain, result = self.open, None
        if chain is not None and chain.site.then is site:
            result = self._extend(chain, site, call)
        if result is None:
            self.settle()
            if site.stage in (Stage.SUM, Stage.ACTIVATION):
                result = self._without_weights(site, call)
        return super().run(site, call) if result is None else result

    def run_weighted(self, site: Site, call: Call, x: Tensor) -> Tensor:
        assert site.weights is not None
        arguments, coded = call.arguments(), self.coded.get(x)
        weight, device = arguments["weight"], x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        batched_input = site.kind == "linear" or x.dim() == weight.dim()
        if site.stage is None or x.dtype not in KERNEL_TYPES or not batched_input or (coded is None and torch.is_grad_enabled()):
            return super().run_weighted(site, call, x)
        live, numbers = self.is_live(site.weights), None
        if site.weights.slot >= 0 and not live:
            if self.batch is None:
                self.batch = WeightBatch(self.layout, self.constants, self.levels, dtype)
            numbers = self.batch.get(site, weight, arguments["bias"], dtype)
        if numbers is None:
            levels, bias = self.rounded_weights(site, call, x)
            numbers = Rounded(levels.detach().to(dtype), None if bias is None else bias.detach(), levels, bias)
        geometry = None
        if site.kind == "conv":
            sides = [per_axis(arguments[name], x.dim() - 2) for name in ("stride", "padding", "dilation")]
            geometry = Geometry(sides[0], sides[1], sides[2], arguments["groups"])
        codes, tables, row = coded or (None, None, 0)
        y, bias = Weighted.apply(
            x.to(dtype),
            numbers.weight,
            numbers.bias,
            numbers.gamma,
            numbers.beta,
            numbers.levels,
            numbers.rounded_bias,
            numbers.folds,
            codes,
            tables,
            (geometry, row, numbers.first_channel),
        )
        chain = _Chain(site, y, y, bias, 1 if geometry else y.dim() - 1)
        if live:
            return self._finish(chain, None)
        return self._continue(chain, site)

    def _continue(self, chain: _Chain, site: Site, in_place: bool = False) -> Tensor:
        chain.site = site
        self.open = None if site.then is None else chain
        return self._finish(chain, site.output, in_place) if site.then is None else chain.handle

    def _extend(self, chain: _Chain, site: Site, call: Call) -> Tensor | None:
        """Note the call in the open chain. None if it is not the call that was planned after all."""
        operands = call.operands()
        position = 0 if operands[0] is chain.handle else len(operands) - 1
        if operands[position] is not chain.handle:
            return None
        if site.stage is Stage.SUM and not self._join(chain, site, operands, position, call.in_place):
            return None
        if site.stage is Stage.ACTIVATION:
            _activate(chain, site, call)
        if site.stage is not Stage.NORM and not (call.in_place and position == 0):
            self.guard.set(chain.handle, chain.site)
            chain.handle = operands[0] if call.in_place else _alias(chain.source)
        return self._continue(chain, site, call.in_place)

    def _join(self, chain: _Chain, site: Site, operands: list[Any], position: int, in_place: bool) -> bool:
        other, source = operands[1 - position], chain.source
        if other.shape != source.shape or other.dtype != source.dtype:
            return False
        if in_place and position == 1 and not (_is_writable(other) and same_order(other, source)):
            return False
        chain.residual = laid_out_like(self.rounded(other, site.inputs[1 - position][1]), source)
        chain.sum_row, chain.context = site.inputs[position][1].row, _autograd_context()
        return True

    def _without_weights(self, site: Site, call: Call) -> Tensor | None:
        """A sum or an activation by itself is still one kernel."""
        operands = call.operands()
        if operands[0].dtype not in KERNEL_TYPES:
            return None
        position = 0
        if site.stage is Stage.SUM:
            # The kernel rounds and measures one operand, which should be one that has not been through that yet.
            position = int(self.done.get(operands[0]) is not None)
            if self.done.get(operands[position]) is not None or operands[1].dtype != operands[0].dtype:
                return None
        source = dense(operands[position])
        direct = call.in_place and _is_writable(operands[0]) and same_order(operands[0], source)
        chain = _Chain(site, source, operands[0] if direct else torch.empty_like(source))
        if site.stage is Stage.ACTIVATION:
            _activate(chain, site, call)
        elif not self._join(chain, site, operands, position, False):
            return None
        result = self._finish(chain, site.output, direct)
        return operands[0].copy_(result) if call.in_place and not direct else result

    def _finish(self, chain: _Chain, output: Quantizer | None, in_place: bool = False) -> Tensor:
        """A traced result is a new tensor, and is copied into the handle only if the model expects it `in_place`."""
        source, site, slope = chain.source, chain.site, chain.slope
        tables = self._tables_for(site, source.dtype) if chain.tabled else None
        quantizer = site.inputs[0][1] if chain.tabled else output
        gated = slope is not None or chain.tabled
        if chain.bias is None and chain.residual is None and not gated and quantizer is None:
            return chain.handle
        grad = torch.is_grad_enabled()
        keeps = grad and output is not None and output.kept
        masks_in_codes = quantizer is not None and (chain.tabled or slope == 0)
        codes = torch.empty_like(source, dtype=torch.uint8) if keeps or (grad and masks_in_codes) else None
        gate = torch.empty_like(source, dtype=torch.uint8) if grad and gated and not masks_in_codes else None
        tracing = torch.compiler.is_compiling()
        out = torch.empty_like(source) if tracing else chain.handle
        table_row = site.table[1] if site.table else 0
        epilogue_into(
            out,
            codes,
            gate,
            self.windows.seen,
            source,
            chain.bias,
            chain.residual,
            self.z,
            None if tables is None else tables.values,
            chain.axis,
            chain.sum_row,
            -1 if quantizer is None else quantizer.row,
            table_row,
            not (chain.tabled and site.inputs[0][1].readers > 1 and self.done.get(source) is not None),
            slope,
        )
        twin = None
        if gated or chain.residual is not None or tracing:  # a bias and rounding leave the gradient as it is
            mask = codes if masks_in_codes else gate
            numbers = (table_row, slope or 0.0, chain.axis)
            slopes = None if tables is None else tables.slopes
            out, twin = Epilogue.apply(out, source, chain.bias, chain.residual, mask, slopes, numbers)
            if tracing and in_place:
                out = chain.handle.copy_(out)
        coded = None
        if output is not None and codes is not None:
            rectified_row = output.row + (len(self.z) if slope == 0 else 0)
            coded = Coded(codes, self.levels, rectified_row) if tables is None else Coded(codes, tables.values, table_row)
        self._note(out, twin if gated else None, output, coded)
        return out

    def _note(self, out: Tensor, twin: Tensor | None, output: Quantizer | None, coded: Coded | None) -> None:
        """Replace what was known of a tensor that has just been written."""
        for notes in (self.done, self.coded, self.twins):
            notes.discard(out)
        if output is not None:
            self.done.set(out, (output, version(out), None))
            if coded is not None:
                self.coded.set(out, coded)
            if twin is not None and output.readers > 1:
                self.twins.set(out, [twin])
                if coded is not None:
                    self.coded.set(twin, coded)

    def _tables_for(self, site: Site, dtype: torch.dtype) -> Tables:
        assert site.table is not None
        key = (site.table[0], dtype)
        if key not in self.tables:
            levels = self.levels[len(self.z) :] if site.rule.rectifies else self.levels
            self.tables[key] = Tables(site, self.constants[f"table_rows{key[0]}"], levels, self.z, dtype)
        return self.tables[key]


def _activate(chain: _Chain, site: Site, call: Call) -> None:
    chain.tabled = site.table is not None
    if site.kind == "leaky_relu":
        chain.slope = float(call.arguments()["negative_slope"])
    elif site.kind == "relu" or site.rule.rectifies:
        chain.slope = 0.0


def _alias(x: Tensor) -> Tensor:
    """Another tensor for the result. When running eagerly it is the same memory."""
    return torch.empty_like(x) if torch.compiler.is_compiling() else x.detach()


def _is_writable(x: Tensor) -> bool:
    """Whether a kernel may put a result straight into x."""
    if torch.compiler.is_compiling():
        return True  # it is copied there
    return view_base(x) is x and is_dense(x) and not (x.requires_grad and x.is_leaf)


def _autograd_context() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), not torch.compiler.is_compiling() and saved_tensor_hooks_active()
