"""Time a training step, and measure its memory, beside float training. Run: python -m benchmarks.training"""

import argparse
import copy
import gc
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch.utils.checkpoint import checkpoint

import bitwright as bw

from .detectors import CrossStage, yolov5s_style
from .timing import default_device, describe, interleaved_seconds, print_row

MIB = 1 << 20
BLOCKS = (
    torchvision.models.resnet.BasicBlock,
    torchvision.models.resnet.Bottleneck,
    torchvision.models.mobilenetv2.InvertedResidual,
    torchvision.models.vision_transformer.EncoderBlock,
    CrossStage,
)


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    dtype: str = "bfloat16"
    size: int = 224
    compiled: bool = False
    channels_last: bool = True

    def __str__(self):
        mode = ", compiled with CUDA graphs" if self.compiled else ""
        mode += "" if self.channels_last else ", contiguous"
        return f"{self.model}, batch {self.batch}, {self.size} px, {self.dtype}{mode}"


CASES = {
    "resnet50": Case("resnet50", 256),
    "resnet50-fp32": Case("resnet50", 256, "float32"),
    "mobilenet": Case("mobilenet_v2", 256),
    "yolo": Case("yolov5s_style", 64, size=640),
    "small": Case("resnet50", 32),
    "small-compiled": Case("resnet50", 32, compiled=True),
    "cpu": Case("resnet18", 16, "float32"),
}


def checkpointed(model, x):
    for block in model.modules():
        if isinstance(block, BLOCKS):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def torchao_qat(model, x):
    """Prepare for torchao's graph-mode int8 QAT with per-channel scales, the flow that it offers for CNNs."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer).to(x.device)


def bitwright_qat(target, model, x):
    bw.prepare(model, x[:2], target)
    bw.calibrate(model, x[:16])
    return model


METHODS = {
    "float": lambda model, x: model,
    "float, BatchNorm folded": lambda model, x: bw.fold_batchnorm(model, x[:2]),
    "checkpointing": checkpointed,
    "torchao QAT": torchao_qat,
    "bitwright": partial(bitwright_qat, bw.NNIE()),
    "bitwright, int8": partial(bitwright_qat, bw.Int8()),
}


class Trainer:
    def __init__(self, model, x, case):
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
        self.model = torch.compile(model, fullgraph=True, mode="reduce-overhead") if case.compiled else model
        self.x, self.dtype = x, getattr(torch, case.dtype)

    def loss(self):
        with torch.autocast(self.x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self.model(self.x)
        return sum(
            torch.mean(y * y, dtype=torch.float32) for y in (outputs if isinstance(outputs, list) else [outputs])
        )

    def step(self):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def memory(self):
        """Return the bytes held after the forward and at the peak, beyond the weights, optimizer state and input."""
        if self.x.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            loss = self.loss()
            saved = torch.cuda.memory_allocated() - before
            loss.backward()
            self.optimizer.zero_grad()
            return saved, torch.cuda.max_memory_allocated() - before
        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(partial(self._note_activation, storages), lambda x: x):
            self.loss().backward()
        return sum(storages.values()), None

    def _note_activation(self, storages, x):
        if x.dim() > 1 and len(x) == len(self.x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()


def build(case, device):
    model = yolov5s_style() if case.model == "yolov5s_style" else torchvision.models.get_model(case.model)
    memory_format = torch.channels_last if case.channels_last else torch.contiguous_format
    model = model.to(device, memory_format=memory_format)
    x = torch.randn(case.batch, 3, case.size, case.size, device=device).contiguous(memory_format=memory_format)
    with torch.no_grad():
        for _ in range(30):  # so that the running statistics fit, as a pretrained model's do
            model(x[:4])
    return model, x


def measure(case, methods, device):
    """Return each method's time and memory. `methods` maps a name to a function that sets a copy of the model up."""
    model, x = build(case, device)
    trainers, rows = {}, {}
    for name, method in methods.items():
        try:
            trainer = Trainer(method(copy.deepcopy(model), x), x, case)
            for _ in range(4 if x.is_cuda else 1):
                trainer.step()
        except (ImportError, RuntimeError) as error:
            if name == "float" or name.startswith("bitwright"):
                raise
            print(f"{name} did not run: {str(error).splitlines()[0][:100]}")
            continue
        trainers[name] = trainer.step
        saved, peak = (None, None) if case.compiled else trainer.memory()  # CUDA graphs keep a pool of their own
        rows[name] = {"saved": saved, "peak": peak}
    for name, seconds in interleaved_seconds(trainers, device, rounds=5, calls=8 if x.is_cuda else 1).items():
        rows[name]["seconds"] = seconds
    return rows


def print_case(case, rows):
    def cell(row, key, unit):
        return (
            ""
            if row[key] is None
            else f"{row[key] / rows['float'][key]:.2f} ({row[key] / unit:.{1 if unit < 1 else 0}f})"
        )

    for name, row in rows.items():
        folded = rows.get("float, BatchNorm folded")
        against_folded = f"{row['seconds'] / folded['seconds']:.2f}" if folded else ""
        first = case if name == "float" else ""
        print_row(
            first, name, cell(row, "seconds", 1e-3), against_folded, cell(row, "saved", MIB), cell(row, "peak", MIB)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all for the device"
    )
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--json", type=Path, help="also write the figures here, for benchmarks.plot")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(describe(args.device) + "\n")
    print_row("Case", "Method", "Time (ms)", "Time to folded", "Saved (MiB)", "Peak (MiB)", header=True)
    results = {}
    for name in args.cases or [name for name in CASES if (name == "cpu") == (args.device.type == "cpu")]:
        case = CASES[name]
        methods = [each for each in args.methods if not case.compiled or each not in ("checkpointing", "torchao QAT")]
        results[str(case)] = measure(case, {each: METHODS[each] for each in ["float", *methods]}, args.device)
        print_case(case, results[str(case)])
        gc.collect()
        torch.cuda.empty_cache()
        if args.json:
            args.json.write_text(json.dumps({"machine": describe(args.device), "cases": results}, indent=1))


if __name__ == "__main__":
    main()
