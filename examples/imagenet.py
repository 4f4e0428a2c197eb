"""Fine-tune a pretrained classifier on labelled images with quantization-aware training (QAT), and export it.

For several processes: torchrun --nproc-per-node 4 -m examples.imagenet ...
"""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler

import bitwright as bw

from . import targets
from .imagenet_parts import Images, labelled_files, new_model, pretrained_model, read_tensors, save_atomically
from .options import new_parser, plain_errors, positive, stop_if_diverged

CALIBRATION_IMAGES = 256


def parse(argv):
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("data", type=Path, help="holds train/ and val/ with a subfolder a class, or train.csv and val.csv")
    targets.add_arguments(parser, "imagenet")
    add("--model", default="torchvision:resnet18", help="torchvision:NAME or timm:NAME")
    add("--weights", type=Path, help="float weights, as safetensors or a torch file, if not the library's")
    add("--size", type=positive, default=224, help="of the model's input")
    add("--crop-share", type=float, default=0.875, help="how much of the shorter side validation keeps")
    add("--mean", type=float, nargs="+", default=[0.485, 0.456, 0.406], help="input = (pixel * scale - mean) / std")
    add("--std", type=float, nargs="+", default=[0.229, 0.224, 0.225], help="in the model's channel order, as --mean")
    add("--scale", type=float, default=1 / 255, help="for pixels from 0 to 255")
    add("--bgr", action="store_true", help="the model takes blue first")
    add("--epochs", type=positive, default=3, help="of the whole schedule; the same again with --resume")
    add("--batch", type=positive, default=64, help="images a step in each process")
    add("--rate", type=float, default=3e-6, help="of Adam; raise it if the classes are new")
    add("--ema", type=float, metavar="DECAY", help="score and export a moving average of the weights")
    add("--amp", choices=["bfloat16", "float16"], help="train under autocast")
    add("--workers", type=int, default=min(8, os.cpu_count()), help="that decode images for each process")
    add("--resume", type=Path, metavar="CHECKPOINT", help="go on from it; repeat that run's other options")
    add("--evaluate", action="store_true", help="only score the weights, or the checkpoint of --resume")
    args = parser.parse_args(argv)
    if args.ema is not None and not 0 < args.ema < 1:
        parser.error("--ema must be between 0 and 1")
    if not 0 < args.crop_share <= 1:
        parser.error("--crop-share must be above 0 and at most 1")
    return args


@contextlib.contextmanager
def process_group(device):
    """Yield this process's device, its rank and the number of processes."""
    if "LOCAL_RANK" not in os.environ:
        yield device, 0, 1
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device, dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def summed_over_ranks(x):
    if dist.is_initialized():
        dist.all_reduce(x)
    return x


class Batches:
    """The model's inputs and their labels, on the device. Pixels travel there as bytes."""

    def __init__(self, images, preprocess, device, args, sampler=None):
        pinned = device.type == "cuda"
        self.loader = DataLoader(images, args.batch, sampler=sampler, num_workers=args.workers, pin_memory=pinned)
        self.preprocess, self.device = preprocess, device

    def __iter__(self):
        for batch in self.loader:
            pixels, labels = (each.to(self.device, non_blocking=True) for each in batch)
            yield self.preprocess(pixels).contiguous(memory_format=torch.channels_last), labels


def train_epoch(model, batches, optimizer, schedule, scaler, average, amp):
    """Train for one epoch, and return the mean loss."""
    model.train()
    totals = torch.zeros(2, device=batches.device)
    for x, labels in batches:
        with torch.autocast(x.device.type, getattr(torch, amp or "bfloat16"), enabled=bool(amp)):
            loss = F.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if average:
            average.update_parameters(model)
        totals[0] += loss.detach() * len(x)
        totals[1] += len(x)
    total, count = summed_over_ranks(totals).tolist()
    return total / count


@torch.no_grad()
def top1(model, batches):
    """Return top-1 accuracy in percent. It runs in float32, since bfloat16 cannot hold all of the chip's levels."""
    model.eval()
    totals = torch.zeros(2, dtype=torch.int64, device=batches.device)
    for x, labels in batches:
        totals[0] += (model(x).argmax(1) == labels).sum()
        totals[1] += len(x)
    right, count = summed_over_ranks(totals).tolist()
    return 100 * right / count


def restore(parts, path, settings):
    """Load a checkpoint into `parts`, and return the number of epochs done."""
    checkpoint = read_tensors(path)
    if "settings" not in checkpoint:
        raise SystemExit(f"error: {path} is not a checkpoint of this script. For plain weights, use --weights.")
    saved = checkpoint["settings"]
    if changed := [f"{key}={saved[key]}" for key, value in settings.items() if saved[key] != value]:
        raise SystemExit(f"error: {path} was made with {', '.join(changed)}. Repeat that run's options.")
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    return checkpoint["epoch"]


def run(args, device, rank, ranks):
    """Train or evaluate. Return the model to export, and its calibration batches."""
    log = print if rank == 0 else lambda *_, **__: None
    preprocess = bw.nnie.Preprocess(args.mean, args.std, scale=args.scale, order="BGR" if args.bgr else "RGB")
    train_files, val_files = (labelled_files(args.data, split) for split in ("train", "val"))
    classes = 1 + max(label for _, label in train_files + val_files)

    def centred(files):
        return Batches(Images(files, args.size, crop_share=args.crop_share), preprocess, device, args)

    sampler = DistributedSampler(train_files, ranks, rank, seed=args.seed)
    training = Batches(Images(train_files, args.size, augment=True), preprocess, device, args, sampler)
    validation = centred(val_files[rank::ranks])  # a sampler would repeat images to even out the ranks
    calibration = [x for x, _ in centred(train_files[:: -(-len(train_files) // CALIBRATION_IMAGES)])]

    torch.manual_seed(args.seed)
    model = new_model(args.model, classes) if args.resume else pretrained_model(args.model, classes, args.weights)
    model.to(device, memory_format=torch.channels_last)
    targets.prepare(model, calibration[0][:1], args.target, preprocess)
    if not args.resume:
        targets.calibrate(model, calibration, args.target)

    optimizer = torch.optim.Adam(model.parameters(), args.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(training.loader))
    scaler = torch.amp.GradScaler(device.type, enabled=args.amp == "float16")
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(args.ema)) if args.ema else None
    scored = average.module if average else model
    parts = {"model": model, "average": average} if average else {"model": model}
    keys = ["model", "target", "size", "mean", "std", "scale", "bgr", "ema"]
    settings = {key: getattr(args, key) for key in [*keys, "epochs", "batch", "rate", "amp"]}
    settings |= {"classes": classes, "processes": ranks}  # the schedule counts steps, which more processes make fewer
    if not args.evaluate:
        parts |= {"optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    binding = {key: settings[key] for key in [*keys, "classes"]} if args.evaluate else settings
    done = restore(parts, args.resume, binding) if args.resume else 0

    log(f"Top-1: {top1(scored, validation):.2f}%", flush=True)
    if args.evaluate:
        return scored, calibration
    (args.out / args.target).mkdir(parents=True, exist_ok=True)  # a bad path should fail before training
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    for epoch in range(done + 1, args.epochs + 1):
        # Each epoch seeds itself, so a resumed run draws what an uninterrupted one does.
        torch.manual_seed(args.seed + epoch * ranks + rank)
        sampler.set_epoch(epoch)
        loss = train_epoch(wrapped, training, optimizer, schedule, scaler, average, args.amp)
        stop_if_diverged(model)
        targets.calibrate(scored, calibration, args.target)
        score = top1(scored, validation)
        log(f"Epoch {epoch}: loss {loss:.3f}, top-1 {score:.2f}%", flush=True)
        if rank == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            state |= {"epoch": epoch, "top1": score, "settings": settings}
            save_atomically(state, args.out / args.target / "checkpoint.pt")
    return scored, calibration


@plain_errors()
def main(argv=None):
    args = parse(argv)
    with process_group(args.device) as (device, rank, ranks):
        model, calibration = run(args, device, rank, ranks)
    if rank == 0 and not args.evaluate:
        targets.export(model, calibration, args.target, args.out / args.target)


if __name__ == "__main__":
    main()
