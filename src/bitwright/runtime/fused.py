"""The fused executor: the values of `Reference`, from fewer passes, launches and saved bytes.

A scheduled chain runs as one convolution, one kernel and one autograd node. The model still makes its calls one by one.
The convolution runs at once, and its tensor is handed on unfinished while the calls that follow are only noted. The
chain's last call finishes it in place. So does any call that the plan did not expect, before it runs, so only one chain
is ever open. Other sites run as in `Reference`, except that autograd keeps codes in place of their rounded inputs.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import PlanError
from ..formats import straight_through
from ..graph.ops import Call, per_axis, pooled_length, relu6_ceiling
from ..kernels import pooling
from ..kernels.convolution import Geometry, may_gate_product
from ..kernels.epilogue import EpilogueArgs, empty_gate, epilogue_into, join_into
from ..kernels.strides import dense, is_dense, laid_out_like, memory_order, same_order
from ..kernels.weights import encode_weight
from ..plan.plan import Fusion, Link, Plan, Quantizer, Schedule, Site
from ..saved_tensors import Coded, foreign_hooks, saving_codes
from ..torch_internals import cudnn_settings, version, view_base
from .executors import Codes, Reference, SharedActivation, Step, chip_operands, geometry_of, with_gradients
from .fused_autograd import Chain, ChainInfo, Gated, Joined, MaxPool, connect_eagerly
from .fused_layers import Handover, convolve
from .fused_tables import CodeTables, RewriteTables, table_constants
from .fused_weights import ChainWeights, WeightBatch, WeightIndex

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_NO_LAYER = ChainWeights(None, None, None, None)


class FusedState:
    """What one model's fused executors keep from forward to forward.

    An unfinished tensor has no place in the autograd graph yet, so it must not enter a checkpoint or a custom autograd
    function. Only a forward with gradients shows where those begin. So the first one in each mode is a warm-up, which
    finishes every call at once, and cuts the chains that would have been open there from this copy of the schedule.
    """

    def __init__(self, plan: Plan, schedule: Schedule, modules: Mapping[str, nn.Module]) -> None:
        self.format_index, self.fusions = schedule.format_index, list(schedule.fusions)
        self.weights = WeightIndex(schedule.batched, modules)
        self.warmed_up: set[bool] = set()  # the values of `training` that have had their warm-up
        self.constants = {**table_constants(plan, schedule), **self.weights.constants}  # on the CPU


class _OpenChain:
    """The calls of a chain that have been noted so far."""

    weights = _NO_LAYER
    geometry: Geometry | None = None
    axis = -1  # of the channels, if there is a bias
    coded: Coded | None = None  # the layer's input
    to_producer: Handover | None = None
    residual: Tensor | None = None
    sum_row = -1
    slope: float | None = None  # of a ReLU, below zero
    ceiling: float | None = None
    table: tuple[int, int] | None = None

    def __init__(self, site: Site, x: Tensor, source: Tensor, handle: Tensor) -> None:
        self.site = site  # the last one noted
        self.next: int | None = None  # the site that may extend it
        self.x, self.source = x, source  # the input of the chain, and of its kernel
        self.handle = handle  # what the model holds, and where the result goes


class Fused(Reference):
    """Runs the scheduled chains, and keeps codes for the other sites."""

    def __init__(self, step: Step, state: FusedState, constants: dict[str, Tensor], training: bool) -> None:
        super().__init__(step)
        self.state, self.fusions, self.constants, self.training = state, state.fusions, constants, training
        self.format, self.all_qparams = (
            step.plan.formats[state.format_index],
            self.qparams.by_format[state.format_index],
        )
        self.code_tables = CodeTables(self.format, constants, self.all_qparams)
        self.clips = self.code_tables.is_affine  # it has no code to spare for a mask, which goes into a gate
        self.grad = torch.is_grad_enabled()
        self.makes_chains = step.whole and not self.qparams.from_batch  # they need the qparams ahead, and all the plan
        self.is_warmup = self.makes_chains and not self.compiling and self.grad and training not in state.warmed_up
        self.open: _OpenChain | None = None
        self.would_be_open: Site | None = None
        self.weight_batch: WeightBatch | None = None
        self.handovers: dict[int, Handover] = {}  # by the id of their tensor
        self.rewrite_tables: dict[tuple[int, torch.dtype], RewriteTables] = {}
        self.hooks = None if self.compiling else foreign_hooks()
        self.cudnn = None if self.compiling else cudnn_settings()

    def run(self, site: Site, call: Call) -> Any:
        chain, fusion = self.open, self.fusions[site.index] if self.makes_chains else None
        if chain is not None and chain.next == site.index:
            assert fusion is not None
            if (result := self._extend(chain, site, fusion, call)) is not None:
                return result
        if chain is not None or self.is_warmup:
            self.flush()
        result = None
        if fusion is not None:
            if fusion.link is Link.LAYER:
                result = self._begin(site, fusion, call)
            elif fusion.link is Link.JOIN:
                result = self._join(site, fusion, call)
            elif fusion.link is not Link.NORM:
                result = self._run_without_layer(site, fusion, call)
            if self.is_warmup and fusion.next is not None:
                self.would_be_open = site
        return super().run(site, call) if result is None else result

    def flush(self) -> None:
        chain, self.open = self.open, None
        site, self.would_be_open = self.would_be_open if chain is None else chain.site, None
        if site is None:
            return
        if self.grad and not self.compiling and (not torch.is_grad_enabled() or foreign_hooks() != self.hooks):
            fusion = self.fusions[site.index]
            self.fusions[site.index] = fusion and replace(fusion, next=None)
            if chain is not None:
                raise PlanError(
                    f"A checkpoint or a custom autograd function now begins right after {site.label}, where none did "
                    "in the first training step. The model now allows for it: run the step again."
                )
        if chain is not None:
            self._close(chain, None, True)

    def finish(self) -> None:
        self.flush()
        if self.qparams.observed is not None:
            for tables in self.rewrite_tables.values():
                tables.observe(self.qparams.observed)
        if self.is_warmup:
            self.state.warmed_up.add(self.training)
        super().finish()
        for handover in self.handovers.values():
            handover.is_exposed |= handover.tensor() is not None

    def expose(self, arguments: Sequence[Any], untracked: bool) -> None:
        super().expose(arguments, untracked)
        for x in arguments:
            if (handover := self.handovers.get(id(x))) is not None and handover.tensor() is x:
                handover.is_exposed = True

    # Sites outside a chain.

    def fake_quantize(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Coded | None]:
        if quantizer.format_index != self.state.format_index or x.dtype not in _KERNEL_TYPES:
            return super().fake_quantize(x, quantizer)
        source, observed, row, grad = dense(x), self.qparams.observed, quantizer.row, torch.is_grad_enabled()
        if self.qparams.from_batch:
            self.qparams.observe(source, quantizer)
            self.code_tables.refresh(row)
            observed = None
        out, qparams = torch.empty_like(source), self.all_qparams
        codes = torch.empty_like(source, dtype=torch.uint8) if grad and self.plan.is_saved[row] else None
        gate = empty_gate(source) if self.clips and grad and x.requires_grad else None
        epilogue_into(out, codes, gate, observed, source, None, None, qparams, None, 0, -1, row, 0, True, None, None)
        rounded = straight_through(x, out) if gate is None else Gated.apply(x, out, gate, memory_order(source))
        return rounded, None if codes is None else Coded(codes, self.code_tables.levels, row)

    def run_op(self, call: Call, operands: Sequence[Any], codes: Codes) -> Any:
        if call.op.name == "max_pool" and (result := _max_pool(call, operands[0])) is not None:
            return result
        with saving_codes(codes):
            return call.run_on(operands)

    def _join(self, site: Site, fusion: Fusion, call: Call) -> Tensor | None:
        """Round the pieces of a concatenation straight into it, as its readers would round the whole."""
        output, operands, grad = fusion.output, call.operands(), torch.is_grad_enabled()
        if output is None or self.compiling or call.arguments()["dim"] not in (1, -3):
            return None
        if len(operands) != len(site.inputs):  # a parameter or a constant is among them, which the plan leaves out
            return None
        pieces = [self.quantize_shared(operands[position], quantizer)[0] for position, quantizer in site.inputs]
        if (out := _empty_concatenation(pieces)) is None:
            return call.run_on(pieces)
        codes = torch.empty_like(out, dtype=torch.uint8) if grad and self.plan.is_saved[output.row] else None
        gate = empty_gate(out) if self.clips and grad else None
        written, rows = (out, codes, gate, self.qparams.observed), (0, output.row, 0)
        join_into(pieces, EpilogueArgs(*written, out, None, None, self.all_qparams, None, -1, *rows, True, None, None))
        out = Joined.apply(out, gate, *pieces)
        coded = None if codes is None else Coded(codes, self.code_tables.levels, output.row)
        self.shared[output.row] = SharedActivation(out, version(out), out, coded, self.plan.readers[output.row])
        return out

    # Chains. Each of these returns None, before it has changed anything, if the call must run by itself.

    def _begin(self, site: Site, fusion: Fusion, call: Call) -> Tensor | None:
        """Run a layer without its bias, and open a chain on the result."""
        spec, (x, weight, bias, *sides) = site.weights, call.positional()
        assert spec is not None
        grad = torch.is_grad_enabled()
        if x.dtype not in _KERNEL_TYPES or (sides and x.dim() != len(spec.shape)) or grad != self.grad:
            return None
        x = x if spec.input_scales is None else chip_operands(site, call)[0]
        shared = self.shared.get(site.inputs[0][1].row)
        x, coded = self.quantize_shared(x, site.inputs[0][1])
        if grad and coded is None:  # it was rounded while gradients were off
            y = self.hold_for_norm(site, self.run_layer(site, call, x, self.layer_weights(site, call, x), []))
            return y if site.output is None else self.quantize(y, site.output)
        device = "cuda" if x.is_cuda else x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        live, weights = self.live and self.has_live_norm(spec), None
        if fusion.weight_index is not None and not live:
            if self.weight_batch is None:
                scales = self.format.scale(self.all_qparams)
                self.weight_batch = WeightBatch(self.state.weights, self.constants, scales, dtype)
            weights = self.weight_batch.get(fusion.weight_index, weight, bias, dtype)
        if weights is None:
            weight, bias = with_gradients(self.layer_weights(site, call, x), call)
            weights = ChainWeights(weight.detach().to(dtype), None if bias is None else bias.detach(), weight, bias)
        geometry = geometry_of(len(spec.shape) - 2, *sides) if sides else None
        if geometry is None:
            y = F.linear(x.detach().to(dtype), weights.rounded).detach()
        else:
            y = convolve(x.detach(), weights.rounded, geometry, self.cudnn)
        chain = _OpenChain(site, x, y, y)
        chain.weights, chain.geometry, chain.coded = weights, geometry, coded
        if shared is not None and coded is shared.coded and x.dtype == dtype:
            chain.to_producer = shared.handover
        if weights.rounded_bias is not None:
            chain.axis = y.dim() - 1 if geometry is None else 1
        if fusion.next is None or live or self.is_warmup:
            output = None if live or fusion.next is not None else fusion.output
            return self.hold_for_norm(site, self._close(chain, output, False))
        self.open, chain.next = chain, fusion.next
        if spec.fold.steps:
            self.guard.forbid(y, site)
        return y

    def _extend(self, chain: _OpenChain, site: Site, fusion: Fusion, call: Call) -> Tensor | None:
        """Note the call in the open chain, and close that if it is the last."""
        operands = call.operands()
        position = 0 if operands[0] is chain.handle else len(operands) - 1
        if operands[position] is not chain.handle:
            return None
        in_place = call.in_place
        if fusion.link is Link.SUM and not self._add_residual(chain, site, operands, position, in_place):
            return None
        if fusion.link is Link.ACTIVATION:
            _add_activation(chain, site, fusion, call)
        if position or not in_place:
            if fusion.link is not Link.NORM:
                self.guard.forbid(chain.handle, chain.site)
            chain.handle = (
                operands[0] if in_place else chain.source.clone() if self.compiling else chain.source.detach()
            )
        chain.site, chain.next = site, fusion.next
        if fusion.next is not None:
            return chain.handle
        self.open = None
        return self._close(chain, fusion.output, in_place)

    def _add_residual(self, chain: _OpenChain, site: Site, operands: list[Any], position: int, in_place: bool) -> bool:
        other, source = operands[1 - position], chain.source
        if other.shape != source.shape or other.dtype != source.dtype:
            return False
        if in_place and position == 1 and not (self._is_writable(other) and same_order(other, source)):
            return False
        chain.residual = laid_out_like(self.quantize_shared(other, site.inputs[1 - position][1])[0], source)
        chain.sum_row = site.inputs[position][1].row
        return True

    def _run_without_layer(self, site: Site, fusion: Fusion, call: Call) -> Tensor | None:
        """Run a sum or an activation by itself, still as one kernel."""
        operands = call.operands()
        if operands[0].dtype not in _KERNEL_TYPES or operands[-1].dtype != operands[0].dtype:
            return None
        position = 0
        if fusion.link is Link.SUM:
            # The kernel rounds and observes one operand, which should be one that has not been through that yet.
            position = int(site.inputs[0][1].row in self.shared)
            if site.inputs[position][1].row in self.shared:
                return None
        source = dense(operands[position])
        direct = call.in_place and self._is_writable(operands[0]) and same_order(operands[0], source)
        chain = _OpenChain(site, source, source, operands[0] if direct else torch.empty_like(source))
        if fusion.link is Link.ACTIVATION:
            _add_activation(chain, site, fusion, call)
        elif not self._add_residual(chain, site, operands, position, False):
            return None
        result = self._close(chain, fusion.output, direct)
        if direct or not call.in_place:
            return result
        written = operands[0].copy_(result)
        if fusion.output is not None and (shared := self.shared.get(fusion.output.row)) is not None:
            shared.source, shared.version, shared.twin = written, version(written), None  # not to be observed again
        return written

    def _close(self, chain: _OpenChain, output: Quantizer | None, in_place: bool) -> Tensor:
        """Run the chain's kernel, connect its result to autograd, and keep it for the readers of `output`.

        A traced result is a new tensor, and is copied into the handle only if the model expects it `in_place`.
        """
        source, slope, weights, grad = chain.source, chain.slope, chain.weights, torch.is_grad_enabled()
        tables, table_row, quantizer, observes = None, 0, output, True
        if chain.table is not None:  # the kernel rounds the rewrite's input, and the table holds the rest
            (group, table_row), quantizer = chain.table, chain.site.inputs[0][1]
            tables = self._rewrite_tables(chain.site, group, source.dtype)
            observes = quantizer.row not in self.shared
        has_spare_code = slope == 0 and chain.ceiling is None and not self.clips
        masks_in_codes = quantizer is not None and (tables is not None or has_spare_code)
        clips = self.clips and (quantizer is not None or chain.residual is not None)
        gated = slope is not None or tables is not None or clips
        codes = gate = None
        if grad and (masks_in_codes or (output is not None and self.plan.is_saved[output.row])):
            codes = torch.empty_like(source, dtype=torch.uint8)
        if grad and (clips or (gated and not masks_in_codes)):
            gate = empty_gate(source)
        out: Any = source if self.compiling else chain.handle
        if gated or quantizer is not None or chain.residual is not None or chain.axis >= 0:
            out = torch.empty_like(source) if self.compiling else out
            epilogue_into(
                out,
                codes,
                gate,
                self.qparams.observed,
                source,
                weights.rounded_bias,
                chain.residual,
                self.all_qparams,
                None if tables is None else tables.values,
                chain.axis,
                chain.sum_row,
                -1 if quantizer is None else quantizer.row,
                table_row,
                observes,
                slope,
                chain.ceiling,
            )
        readers = 0 if output is None else self.plan.readers[output.row]
        wants_twin = grad and gated and not self.compiling and readers > 1
        hands_over = grad and gated and 0 < readers <= 2 and not self.compiling and may_gate_product(source)
        handover = Handover() if hands_over else None
        input_codes, input_tables, input_row = chain.coded or (None, None, 0)
        info = ChainInfo(
            self.compiling,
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
            weights.folds,
            weights.first_channel,
            weights.qparams,
            chain.to_producer,
            handover,
        )
        rounded = (
            encode_weight(weights.rounded, weights.qparams) if grad and weights.qparams is not None else weights.rounded
        )
        kept = (codes if masks_in_codes else None, gate, input_codes, rounded)
        if self.compiling and chain.residual is chain.x:  # Dynamo refuses one tensor as two inputs
            chain.residual = chain.x.view_as(chain.x)
        inputs = (chain.x, chain.residual, weights.weight, weights.bias, weights.gamma, weights.beta)
        connect = Chain.apply if self.compiling else connect_eagerly
        out, twin = connect(out, *inputs, kept, info), None
        if wants_twin:
            out, twin = out
        elif self.compiling and in_place:
            out = chain.handle.copy_(out)
        if output is not None and readers:
            coded = None
            if codes is not None and tables is not None:
                coded = Coded(codes, tables.values, table_row)
            elif codes is not None:
                first = self.code_tables.first_after_relu if slope == 0 else 0
                coded = Coded(codes, self.code_tables.levels, first + output.row)
            self.shared[output.row] = SharedActivation(out, version(out), out, coded, readers, twin, handover)
            if handover is not None:
                handover.tensor, self.handovers[id(out)] = weakref.ref(out), handover
        return out

    def _rewrite_tables(self, site: Site, group: int, dtype: torch.dtype) -> RewriteTables:
        if (group, dtype) not in self.rewrite_tables:
            rows = self.constants[f"table_rows{group}"]
            self.rewrite_tables[group, dtype] = RewriteTables(site, rows, self.code_tables, dtype)
        return self.rewrite_tables[group, dtype]

    def _is_writable(self, x: Tensor) -> bool:
        """Return whether a kernel may put a result straight into x. A traced one is copied there."""
        return self.compiling or (view_base(x) is x and is_dense(x) and not (x.requires_grad and x.is_leaf))


def _add_activation(chain: _OpenChain, site: Site, fusion: Fusion, call: Call) -> None:
    if site.rewrite is not None:
        if site.arguments and _has_changed(site.arguments, call.arguments()):
            raise PlanError(
                f"The bounds or slope of {site.label} have changed since prepare(). To vary them, pass fuse=False."
            )
        chain.table, chain.slope = fusion.table, 0.0 if site.rewrite.relu_first else None
    elif site.op.name == "leaky_relu":
        chain.slope = float(call.arguments()["negative_slope"])
    else:
        chain.slope, chain.ceiling = 0.0, relu6_ceiling(call.arguments()) if site.op.name == "relu6" else None


def _has_changed(planned: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    return any(given.get(name) != value for name, value in planned.items())


def _empty_concatenation(pieces: Sequence[Tensor]) -> Tensor | None:
    """Allocate the concatenation of images' channels, or return None unless they are alike and in one layout."""
    first = pieces[0]
    alike = (x.dim() == 4 and x.dtype == first.dtype and x.numel() and x.shape[2:] == first.shape[2:] for x in pieces)
    if first.dtype not in _KERNEL_TYPES or not all(alike) or any(len(x) != len(first) for x in pieces):
        return None
    shape = len(first), sum(x.shape[1] for x in pieces), *first.shape[2:]
    for layout in (torch.contiguous_format, torch.channels_last):
        if all(x.is_contiguous(memory_format=layout) for x in pieces):
            return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=layout)
    return None


def _max_pool(call: Call, x: Tensor) -> Tensor | None:
    """Run our own max pool, or return None for the forms that are left to torch."""
    arguments = call.arguments()
    if x.dim() != 4 or x.dtype not in _KERNEL_TYPES or not 0 < x.numel() < pooling.MAX_ELEMENTS:
        return None
    kernel, padding, dilation = (per_axis(arguments[name], 2) for name in ("kernel_size", "padding", "dilation"))
    stride = per_axis(arguments["stride"] or kernel, 2)
    plain = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    if min(stride) < 1 or not all(0 <= 2 * each <= side for each, side in zip(padding, kernel, strict=True)):
        return None  # torch refuses these
    size = [pooled_length(x.shape[2 + i], kernel[i], stride[i], padding[i], arguments["ceil_mode"]) for i in (0, 1)]
    if not plain or dilation != (1, 1) or kernel[0] * kernel[1] > pooling.MAX_WINDOW or min(size) < 1:
        return None
    return MaxPool.apply(x, [*kernel, *stride, *padding], size)
