"""Time the quantization kernels as multiples of `x.clone()`. Run: python -m benchmarks.kernels"""

import argparse
from functools import partial
from itertools import product

import torch

import bitwright as bw

from .timing import default_device, describe, interleaved_seconds, print_row


def print_affine(count, device):
    """Time `fake_quantize` with a given min and max, on a weight with rows of 1,024 values in 64 groups."""
    print_row("Scales per", "Type", "`clone`, ms", "`fake_quantize`", "With a mask for backward", "torch", header=True)
    for per, dtype in product(("tensor", "group", "channel"), (torch.float32, torch.bfloat16)):
        fmt, x = bw.Affine(per=per), torch.randn(count >> 10, 1 << 10, device=device).to(dtype)
        rows = x.view({"tensor": 1, "group": 64, "channel": len(x)}[per], -1)
        bounds = tuple(rows.float().aminmax(dim=1))
        qparams = fmt.window(*bounds)
        scale, zero_point = fmt.unit(qparams).contiguous(), fmt.zero_point(qparams)
        if per == "tensor":
            torchs = partial(torch.fake_quantize_per_tensor_affine, x, scale, zero_point, 0, 255)
        else:
            torchs = partial(torch.fake_quantize_per_channel_affine, rows, scale, zero_point, 0, 0, 255)
        ours = [partial(bw.fake_quantize, each, fmt, bounds, groups=64) for each in (x, x.detach().requires_grad_())]
        calls = dict(enumerate([x.clone, *ours, torchs]))
        clone, *others = interleaved_seconds(calls, device, rounds=7, calls=50 if x.is_cuda else 1).values()
        print_row(
            per, str(dtype).removeprefix("torch."), f"{clone * 1e3:.3g}", *(f"{each / clone:.2f}" for each in others)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    device = parser.parse_args().device
    on_gpu = device.type == "cuda"
    count = 1 << (26 if on_gpu else 25)
    print(f"{describe(device)}; {count >> 20}M elements\n")
    columns = ["Fake-quantize, static", "Fake-quantize, dynamic", "Encode", "Decode"]
    print_row("Format", "Type", "`clone`, ms", *columns, header=True)
    for bits, dtype in [(8, torch.float32), (8, torch.bfloat16), (8, torch.float16), (16, torch.float32)]:
        fmt, x = bw.GFPQ(bits), torch.randn(count, device=device).to(dtype)
        z = fmt.window(x.min(), x.max())
        kernels = [
            partial(fmt.round, x, z),
            partial(bw.fake_quantize, x, fmt),
            partial(fmt.encode, x, z),
            partial(fmt.decode, fmt.encode(x, z), z, dtype),
        ]
        seconds = interleaved_seconds(dict(enumerate([x.clone, *kernels])), device, rounds=7, calls=50 if on_gpu else 1)
        clone, *others = seconds.values()
        print_row(
            fmt, str(dtype).removeprefix("torch."), f"{clone * 1e3:.3g}", *(f"{each / clone:.2f}" for each in others)
        )
    print()
    print_affine(count, device)


if __name__ == "__main__":
    main()
