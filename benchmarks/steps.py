"""The networks and the training step that the speed and memory benchmarks share."""

import copy
import gc
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torchvision
from torch.utils.checkpoint import checkpoint

from .detectors import CrossStage, yolov5s_style
from .timing import interleaved_seconds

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
    channels_last: bool = True

    def __str__(self):
        mode = "" if self.channels_last else ", contiguous"
        return f"{self.model}, batch {self.batch}, {self.size} px, {self.dtype}{mode}"


def checkpointed(model, x):
    for block in model.modules():
        if isinstance(block, BLOCKS):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


class Trainer:
    def __init__(self, model, x, case):
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
        self.model = model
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
        """Return the bytes held after the forward and at the peak, beyond the weights, optimizer state and input.

        A CPU's allocator tells no peak.
        """
        if self.x.is_cuda:
            return gpu_memory(self.loss, self.optimizer)
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = self.loss()
        loss.backward()
        self.optimizer.zero_grad()
        return sum(event.self_cpu_memory_usage for event in profile.events()), None


def gpu_memory(forward, optimizer):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = forward()
    saved = torch.cuda.memory_allocated() - before
    loss.backward()
    optimizer.zero_grad()
    return saved, torch.cuda.max_memory_allocated() - before


@contextmanager
def without_cudnn():
    """For setting up. cuDNN would try its algorithms for each batch size, which takes longer than all the steps."""
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = True


def build(case, device):
    model = yolov5s_style() if case.model == "yolov5s_style" else torchvision.models.get_model(case.model)
    memory_format = torch.channels_last if case.channels_last else torch.contiguous_format
    model = model.to(device, memory_format=memory_format)
    x = torch.randn(case.batch, 3, case.size, case.size, device=device).contiguous(memory_format=memory_format)
    with torch.no_grad(), without_cudnn():
        for _ in range(30):  # so that the running statistics fit, as a pretrained model's do
            model(x[:4])
    return model, x


def measure(case, methods, device):
    """Return each method's time and memory. `methods` maps a name to a function that sets a copy of the model up."""
    model, x = build(case, device)
    trainers, rows = {}, {}
    for name, method in methods.items():
        trainer = Trainer(method(copy.deepcopy(model), x), x, case)
        for _ in range(4 if x.is_cuda else 2):
            trainer.step()
        trainers[name] = trainer.step
        saved, peak = trainer.memory()
        rows[name] = {"saved": saved, "peak": peak}
    for name, seconds in interleaved_seconds(trainers, device, rounds=5, calls=8 if x.is_cuda else 1).items():
        rows[name]["seconds"] = seconds
    return rows


def release():
    gc.collect()
    torch.cuda.empty_cache()
