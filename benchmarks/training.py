"""Time a training step, and measure its memory, beside float training. Run: python -m benchmarks.training"""

import argparse
import copy
import json
from functools import partial
from pathlib import Path

import torch

import bitwright as bw

from .steps import Case, Trainer, build, checkpointed, measure, release, without_cudnn
from .timing import default_device, describe, interleaved_seconds, print_row

MIB = 1 << 20
CASES = {
    "resnet50": Case("resnet50", 256),
    "resnet50-32": Case("resnet50", 32),
    "mobilenet-v2": Case("mobilenet_v2", 256),
    "mobilenet-v3": Case("mobilenet_v3_large", 256),
    "efficientnet": Case("efficientnet_b0", 128),
    "squeezenet": Case("squeezenet1_1", 256),
    "yolo": Case("yolov5s_style", 64, size=640),
    "yolo-16": Case("yolov5s_style", 16, size=640),
    "resnet50-fp32": Case("resnet50", 256, "float32"),
    "cpu": Case("resnet18", 16, "float32"),
}
DEFAULT_CASES = {"cpu": ["cpu"], "cuda": [name for name, case in CASES.items() if case.dtype == "bfloat16"]}
COMPILED_CASES = [CASES["resnet50"], CASES["mobilenet-v2"]]  # by default only these, since each takes a minute


def torchao_qat(model, x):
    """Prepare for torchao's graph-mode int8 QAT with per-channel scales, the flow that it offers for CNNs."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer).to(x.device)


def bitwright_qat(model, x, **options):
    bw.prepare(model, x[:2], **options)
    bw.calibrate(model, x[:16])
    return model


class InFloat(torch.nn.Module):
    """Float training, with live BatchNorm, under bitwright's replay."""

    def __init__(self, model, x):
        super().__init__()
        self.model = bw.prepare(model, x[:2], batchnorm="live", cuda_graphs=True)

    def forward(self, x):
        with bw.float_mode(self.model):
            return self.model(x)


def folded(model, x):
    return bw.fold_batchnorm(model, x[:2])


def compiled(model, x):
    return torch.compile(model, fullgraph=True, mode="reduce-overhead")


METHODS = {
    "float": lambda model, x: model,
    "folded": folded,
    "checkpointing": checkpointed,
    "torchao": torchao_qat,
    "nnie": partial(bitwright_qat, target=bw.NNIE()),
    "int8": partial(bitwright_qat, target=bw.Int8()),
    "float-replayed": InFloat,
    "nnie-replayed": partial(bitwright_qat, target=bw.NNIE(), cuda_graphs=True),
    "int8-replayed": partial(bitwright_qat, target=bw.Int8(), cuda_graphs=True),
    "symmetric-replayed": partial(bitwright_qat, target=bw.Int8(symmetric=True), cuda_graphs=True),
    "float-compiled": compiled,
    "folded-compiled": lambda model, x: compiled(folded(model, x), x),
}
DEFAULT_METHODS = {
    "cpu": ["folded", "checkpointing", "nnie", "int8"],
    "cuda": [name for name in METHODS if name not in ("folded", "checkpointing", "torchao")],
}


def measure_alone(case, method, model, x, device):
    """Return the time of a step, and all the memory that torch reserves for it while nothing else is on the GPU."""
    x = x.to(device)
    with without_cudnn():
        trainer = Trainer(method(copy.deepcopy(model).to(device), x), x, case)
    for _ in range(4):
        trainer.step()
    release()  # of what cuDNN's trials took
    torch.cuda.reset_peak_memory_stats(device)
    seconds = interleaved_seconds({"step": trainer.step}, device, rounds=5, calls=6)["step"]
    return {"seconds": seconds, "bytes": torch.cuda.max_memory_reserved(device)}


def measure_on_gpu(cases, methods, device, compiled_cases):
    """Yield each case, method and figures. Float goes first in all cases, before any graph has left a workspace."""
    built = {case: [each.cpu() for each in build(case, device)] for case in cases}
    for name in methods:
        for case in compiled_cases if name.endswith("compiled") else cases:
            release()
            yield case, name, measure_alone(case, METHODS[name], *built[case], device)
            if name.endswith("compiled"):
                torch.compiler.reset()  # which frees its graphs


def measure_on_cpu(cases, methods, device):
    for case in cases:
        for name, row in measure(case, {name: METHODS[name] for name in methods}, device).items():
            yield case, name, {"seconds": row["seconds"], "bytes": row["saved"]}


def print_table(results, methods):
    print_row("Case", "float: ms / MiB", *methods[1:], header=True)
    for case, rows in results.items():
        seconds, size = rows["float"]["seconds"], rows["float"]["bytes"]
        ratios = {name: f"{row['seconds'] / seconds:.2f} / {row['bytes'] / size:.2f}" for name, row in rows.items()}
        print_row(case, f"{seconds * 1e3:.1f} / {size / MIB:.0f}", *(ratios.get(name, "") for name in methods[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), help="float is always measured")
    parser.add_argument("--json", type=Path, help="also write the figures here, for benchmarks.plot")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    cases, results = [CASES[name] for name in args.cases or DEFAULT_CASES[args.device.type]], {}
    methods = [name for name in METHODS if name in ("float", *(args.methods or DEFAULT_METHODS[args.device.type]))]
    on_gpu = partial(measure_on_gpu, compiled_cases=cases if args.cases else COMPILED_CASES)
    for case, name, row in (measure_on_cpu if args.device.type == "cpu" else on_gpu)(cases, methods, args.device):
        results.setdefault(str(case), {})[name] = row
        if args.json:
            args.json.write_text(json.dumps({"machine": describe(args.device), "cases": results}, indent=1))
    print(describe(args.device) + "\n")
    print_table(results, methods)


if __name__ == "__main__":
    main()
