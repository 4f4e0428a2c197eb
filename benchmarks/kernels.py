"""Times the GFPQ kernels as multiples of `x.clone()`. Run: python -m benchmarks.kernels"""

import argparse
from functools import partial

import torch

import bitwright as bw
from bitwright.kernels.backends import forced_backend

from .timing import default_device, describe, interleaved_seconds, print_row


def by_reference(fmt, x, z):
    with forced_backend("reference"):
        return fmt.round(x, z)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    device = parser.parse_args().device
    on_gpu = device.type == "cuda"
    count = 1 << (26 if on_gpu else 25)
    print(f"{describe(device)}; {count >> 20}M elements\n")
    columns = ["Round, fixed range", "Round, own range", "Encode", "Decode", "Plain-torch reference"]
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
        seconds.update(interleaved_seconds({"reference": partial(by_reference, fmt, x, z)}, device, rounds=1, calls=1))
        clone, *others = seconds.values()
        print_row(
            fmt, str(dtype).removeprefix("torch."), f"{clone * 1e3:.3g}", *(f"{each / clone:.2f}" for each in others)
        )


if __name__ == "__main__":
    main()
