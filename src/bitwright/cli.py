"""The `bitwright` command: flags and printing. Each command imports the library itself, so `--help` needs no torch."""

import io
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .console import for_stdout, print_error, printable
from .errors import BitwrightError, BitwrightWarning
from .io.signals import stops_as_ctrl_c


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # a usage error, whose class is private, repeats file names that a glob gave
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = printable(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Quantization-aware training and post-training quantization for PyTorch that match the chip.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")]
_OWN = "the model's own"


@app.command()
def demo(out: Annotated[Path, typer.Option(help="The folder for the mapper's files.")] = Path("out/demo")) -> None:
    """Train a small CNN on digits, fine-tune it under NNIE's arithmetic, export it and check the export."""
    from .demo import run_demo

    print(for_stdout(run_demo(out)))


@app.command()
def convert(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            help="timm:NAME, torchvision:NAME, ultralytics:FILE.pt, module:factory, FILE.py:factory, FILE.onnx, "
            "FILE.prototxt or a mapper's FILE.cfg."
        ),
    ],
    images: Annotated[Path, typer.Option(help="A folder of images like those that the chip will see.")],
    out: Annotated[Path, typer.Option(help="The folder to write in.")],
    weights: Annotated[
        Path | None,
        typer.Option(help="A caffemodel, safetensors or a torch checkpoint. A prepared model's brings its settings."),
    ] = None,
    classes: Annotated[int | None, typer.Option(min=1, help="How many classes --weights has.")] = None,
    name: Annotated[str, typer.Option(help="The stem of the files' names.")] = "model",
    size: Annotated[str | None, typer.Option(help="224, or height and width as 360x640.", show_default=_OWN)] = None,
    grey: Annotated[bool, typer.Option("--grey", help="The model takes one channel.")] = False,
    mean: Annotated[str | None, typer.Option(help="One number, or three with commas.", show_default=_OWN)] = None,
    std: Annotated[str | None, typer.Option(help="As --mean.", show_default=_OWN)] = None,
    scale: Annotated[
        str | None, typer.Option(help="input = (pixel * scale - mean) / std.", show_default="1/255")
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes BGR. So do --mean and --std.")] = False,
    target: Annotated[
        str | None, typer.Option(help="nnie for the mapper's files, or int8 for ONNX.", show_default="nnie")
    ] = None,
    bits: Annotated[
        int | None, typer.Option(help="Of NNIE's activations and weights: 8 or 16.", show_default="8")
    ] = None,
    per: Annotated[
        str | None,
        typer.Option(help="A weight range per tensor or channel, or for int8 group.", show_default="channel"),
    ] = None,
    reduce_range: Annotated[bool, typer.Option("--reduce-range", help="For int8 on x86 CPUs without VNNI.")] = False,
    engine: Annotated[
        str | None,
        typer.Option(help="Write int8 for onnxruntime, openvino, rknn, qnn or tensorrt.", show_default="onnxruntime"),
    ] = None,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="For int8, signed activations around 0.")] = False,
    weight_bits: Annotated[
        int | None,
        typer.Option(help="For int8, 4 to 8. With 4, the first, last and depthwise layers keep 8.", show_default="8"),
    ] = None,
    activation_bits: Annotated[int | None, typer.Option(help="For int8, 8 or 16.", show_default="8")] = None,
    fixed_batch: Annotated[bool, typer.Option("--fixed-batch", help="For int8, one image at a time.")] = False,
    high_precision: Annotated[
        int, typer.Option(min=0, help="Give 16 bits, or else float, to this many layers that gain most.")
    ] = 0,
    max_loss: Annotated[
        float | None, typer.Option(help="The loss of mAP, accuracy or the like to accept. Finds the wide layers.")
    ] = None,
    equalize: Annotated[bool, typer.Option(help="Even out the channels of activations, where that helps.")] = True,
    stand_ins: Annotated[
        bool, typer.Option("--stand-ins", help="Train a ReLU in for dearer activations, such as ReLU6.")
    ] = False,
    output: Annotated[
        list[str] | None, typer.Option(help="End the network at this module, or tensor of the file. May be repeated.")
    ] = None,
    yuv: Annotated[
        bool | None, typer.Option(help="For NNIE, the board feeds YUV420SP, not B, G, R planes.", show_default=False)
    ] = None,
    keep_names: Annotated[
        bool, typer.Option("--keep-names", help="Give the export the names of the model's file.")
    ] = False,
    letterbox: Annotated[
        bool | None, typer.Option(help="Fit each image whole, on grey.", show_default="only for Ultralytics")
    ] = None,
    input: Annotated[
        list[str] | None,
        typer.Option(help="For another input: NAME=FOLDER of images, NAME=FILE.npy or NAME=1,2. May be repeated."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=0, help="Of fine-tuning; 0 only calibrates.", show_default="400, or fewer on a CPU"),
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="The most images at a time.")] = 32,
    augment: Annotated[bool, typer.Option(help="Mirror and shift the images in fine-tuning.")] = True,
    labels: Annotated[
        Path | None,
        typer.Option(help="To score against: a CSV file or class folders; YOLO labels or COCO JSON; or masks."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="classification, detection, segmentation, embedding, image or other.", show_default="from the outputs"
        ),
    ] = None,
    decode: Annotated[
        str | None,
        typer.Option(
            help="A detector's layout: yolov5, yolov8, yolox or FILE.py:function.", show_default="from the outputs"
        ),
    ] = None,
    device: Device = None,
) -> None:
    """Fine-tune a float model without labels, write it for NNIE's mapper or as int8 ONNX, verify that, and report."""
    from . import conversion

    if text := str(conversion.convert(**context.params)):  # its keywords are these flags
        print(text)


@app.command()
def simulate(
    cfg: Annotated[Path, typer.Argument(help="The mapper's configuration file.")],
    images: Annotated[Path | None, typer.Option(help="An image or a folder.", show_default="the cfg's list")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the outputs here, as safetensors.")] = None,
    in_float: Annotated[bool, typer.Option("--float", help="Run in float, not under the chip's arithmetic.")] = False,
    ranges: Annotated[
        Path | None,
        typer.Option(help="The mapper's .wk file, for its ranges.", show_default="measured on the cfg's list"),
    ] = None,
    letterbox: Annotated[bool, typer.Option("--letterbox", help="Fit each of --images whole, on grey.")] = False,
    device: Device = None,
) -> None:
    """Run a Caffe model under the mapper's arithmetic, and tell how far it is from float."""
    from .distributed import exact_device
    from .io.memory import explaining_no_memory
    from .io.ownership import typed_path
    from .io.staging import check_writable, claimed
    from .nnie.simulator import simulate_files
    from .nnie.written import outputs_claim

    cfg, images, out = typed_path(cfg), images and typed_path(images), out and typed_path(out)
    cure = "Give fewer --images, or another --device."
    with claimed(outputs_claim(out)) if out else nullcontext(), explaining_no_memory(cure), exact_device(device) as on:
        if out is not None:
            check_writable(out.parent)
        print(for_stdout(simulate_files(cfg, images, out, in_float, on, ranges and typed_path(ranges), letterbox)))
    if out is not None:
        print(for_stdout(f"\nWrote {out}, with one row an input."))


@app.command()
def compare(
    cfg: Annotated[Path, typer.Argument(help="The configuration file that the mapper ran, or a selftest's folder.")],
    dumps: Annotated[
        Path | None,
        typer.Argument(
            metavar="[RESULT]",
            help="The .wk file that it wrote, or the folder where it ran at log_level 3.",
            show_default="the cfg's folder",
        ),
    ] = None,
) -> None:
    """Compare what the mapper wrote with the simulation, layer by layer. Exits with 1 if a layer differs."""
    from .io.ownership import typed_path
    from .nnie.compare import compare_files
    from .selftest import is_selftest, read_results

    cfg = typed_path(cfg)
    if dumps is None and is_selftest(cfg):
        text, agrees = read_results(cfg)
    else:
        comparison = compare_files(cfg, typed_path(dumps or cfg.parent))
        text, agrees = str(comparison), comparison.first_fault is None
    print(for_stdout(text))
    if not agrees:
        raise typer.Exit(1)


@app.command()
def inspect(
    wk: Annotated[Path, typer.Argument(help="A .wk file, built for the chip or for the vendor's simulator.")],
    every_layer: Annotated[bool, typer.Option("--all", help="Give each group of a convolution its own row.")] = False,
) -> None:
    """List a compiled network's inputs, outputs and hardware layers, with their ranges."""
    from .nnie.wk import read_wk
    from .nnie.wk.contents import describe

    print(for_stdout(describe(read_wk(wk), every_layer)))


@app.command()
def selftest(
    out: Annotated[Path, typer.Option(help="The folder to write in.")] = Path("out/selftest"),
) -> None:
    """Write a tiny network for each form of layer that exports have, and a script that runs your mapper on them."""
    from .io.ownership import typed_path
    from .selftest import write_selftest

    print(for_stdout(write_selftest(typed_path(out))))


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for --help, and for what a model's own code prints
    with warnings.catch_warnings(), stops_as_ctrl_c():
        warnings.simplefilter("default", BitwrightWarning)
        warnings.showwarning = lambda message, *_, **__: print_error(f"Warning: {message}")
        try:
            app(arguments, prog_name="bitwright")
        except BitwrightError as error:
            print_error(f"Error: {error}")
            raise SystemExit(2) from None
