"""Write a .wk file for a cfg, in the layout of a build for the chip.

It uses our own arithmetic, so it tests the reading and matching of files, and says nothing of the real mapper.
"""

import struct

import torch

import bitwright as bw
from bitwright.nnie.blobs import blob_sides
from bitwright.nnie.parameters import bias_steps, factor_and_shift, weight_z
from bitwright.nnie.wk.contents import LAYER_TYPES

NUMBERS = {name: number for number, name in LAYER_TYPES.items()} | {"Flatten": 39}
UNKNOWN, NO_LAYER = 77, ("Concat", "Slice")


def chunks_of(unit, input_z):
    """Yield each group's multiplier and raw chunks."""
    layer, fmt = unit.layer, bw.GFPQ(unit.bits)
    count, steps = layer.params["num_output"], bias_steps(layer, fmt, input_z).double()
    codes = fmt.encode(layer.blobs[0], weight_z(layer, fmt)).int()
    codes = (codes.transpose(0, 1) if layer.type == "Deconvolution" else codes).reshape(count, -1)
    factor, shift = factor_and_shift(unit.norms) if unit.norms else (1, torch.zeros(count))
    bias = layer.blobs[1] if len(layer.blobs) > 1 else 0
    heads = torch.stack([bias / steps, factor * steps * 2**42, shift * 4096, steps * 0], 1).round().int()
    if layer.type == "DepthwiseConv":
        body = torch.nn.functional.pad(codes, (0, 0, 0, 64 - count), value=0x80).T.byte()
        yield int(heads[0, 1]), [heads[:, 0].numpy().tobytes().ljust(256, b"\0") + body.numpy().tobytes()]
        return
    each, zero = (4, 0x80) if unit.bits == 8 else (1, 0x800)
    for rows, words, step in zip(*(x.chunk(layer.groups) for x in (codes, heads, steps)), strict=True):
        rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 32, 0, -len(rows) % each), value=zero)
        if unit.bits == 8:
            bodies = rows.reshape(-1, 4, rows.shape[1] // 16, 16).transpose(1, 2).byte()
        else:
            bodies = ((rows & 0x7FF) << 2 | rows >> 11 << 15).short()
        pairs = zip(words.split(each), bodies, strict=True)
        yield (
            round(float(step[0]) * 2**42),
            [a.numpy().tobytes().ljust(64, b"\0") + b.numpy().tobytes() for a, b in pairs],
        )


def compile_wk(cfg, path):
    (simulator := bw.nnie.Simulator(cfg)).calibrate(torch.device("cpu"))
    chip, records, program, settings, chunks = simulator.chip, [], [], [], []
    hardware, shapes = chip.hardware, chip.hardware.shapes()

    def z_at(unit, index):
        return int(chip.z[unit.layer.name][index]) * (8 if unit.bits == 8 else 1)

    def z_of(buffer):
        reader = buffer.readers[0]
        return z_of(reader.outputs[0]) if reader.layer.type == "Permute" else z_at(reader, reader.inputs.index(buffer))

    def add(kind, buffer, groups=1, loads=(), activation=1):
        channels, height, width = blob_sides(shapes[buffer])
        fields = {8: 1, 16: 2, None: 4}[buffer.bits], width, height, channels // groups, len(records), len(program)
        records.append(struct.pack("<2BH2xHI14xHIi12x", kind, *fields, z_of(buffer) if buffer.bits else 0))
        program.extend([*(4 | 1 << 47 | (z & 0x1FFF) << 50 for z in loads), 5 | activation << 34])

    for buffer in hardware.inputs.values():
        add(NUMBERS["Preprocess"], buffer)
    for unit in (each for each in hardware.units if each.layer.type not in NO_LAYER):
        layer, merged = unit.layer, unit.activation
        loads = [z_at(unit, index) for index, rounds in enumerate(unit.rounds) if rounds]
        activation = 1 if merged is None else 6 if merged.type == "ReLU" and not merged.params["negative_slope"] else 5
        has_chunks = layer.type.endswith(("onvolution", "Conv"))
        for multiplier, own in chunks_of(unit, chip.z[layer.name][0]) if has_chunks else [(0, [])]:
            add(
                UNKNOWN if layer.params.get("pool") == "AVE" else NUMBERS.get(layer.type, UNKNOWN),
                unit.outputs[0],
                layer.groups,
                loads,
                activation,
            )
            chunks += [struct.pack("<BH", 0, len(each)) + each + b"\0\0" for each in own]
            if "kernel" in layer.params:
                gaps = layer.params.get("dilation", (1, 1))
                extent = [max(size - 1, 0) * gap + 1 for size, gap in zip(layer.params["kernel"], gaps, strict=True)]
                item = multiplier, b"\0\x23\0\xf0\xff\xff\0\x10", *extent[::-1], *[1] * 6
                settings.append(struct.pack("<4xi8x8s16x8B", *item))
    for buffer in hardware.outputs.values():
        add(NUMBERS["Report"], buffer)

    nodes = b""
    for name, buffer in (*hardware.inputs.items(), *hardware.outputs.items()):
        channels, height, width = blob_sides(shapes[buffer])
        nodes += struct.pack("<3IB3x48s", height, width, channels, 1, name.encode())
    starts = torch.tensor([0, *map(len, chunks)]).cumsum(0).tolist()
    index = b"".join(struct.pack("<2I", start, len(each)) for start, each in zip(starts, chunks, strict=False))
    sections = {0x40: b"".join(settings), 0x50: b"".join(chunks), 0x60: index, 0xB0: b"".join(records)}
    sections[0xC8] = struct.pack(f"<{len(program)}Q", *program)
    header, body = bytearray(208), b""
    struct.pack_into("<I4x4B29xB2xI", header, 8, 192, 1, 1, 1, 2, 1, len(header) + len(nodes))
    header[0xC1:0xC3] = len(hardware.inputs), len(hardware.outputs)
    for pointer, data in sections.items():
        struct.pack_into("<2I", header, pointer, len(body), len(data))
        body += data
    path.write_bytes(header + nodes + body)
    return path
