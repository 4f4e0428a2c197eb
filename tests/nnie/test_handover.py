"""The manifest, the C header, padded blobs and YUV input."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bitwright as bw
from bitwright.nnie import Preprocess, Simulator, decode_blob
from tests.models import Net, conv, relative_error

HOSTILE = 'x*/ "\\ ??/ 照\n%s'
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "3d-net.io.h"
#include "3d-net.io.h"

int main(int count, char **arguments)
{
    int index;
    size_t stride = (size_t)atoi(arguments[count - 1]);
    FILE *meanings = fopen("meanings", "wb");
    for (index = 0; index < NET_3D_NET_OUTPUT_COUNT; index++) {
        const bitwright_blob *blob = &net_3d_net_outputs[index];
        size_t bytes = stride ? stride * blob->channels * blob->height : blob->bytes;
        unsigned char *data = (unsigned char *)malloc(bytes);
        float *values = (float *)malloc(bitwright_count(blob) * sizeof(float));
        FILE *file = fopen(blob->name, "rb");
        if (!file || fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF) return 1;
        bitwright_decode(blob, data, stride, values);
        bitwright_encode(blob, values, stride, data);
        bitwright_decode(blob, data, stride, values);
        fwrite(values, sizeof(float), bitwright_count(blob), stdout);
        fputs(blob->meaning, meanings);
    }
    return net_3d_net_inputs[0].stride != 16;
}
"""


def padded(y, stride):
    """Lay an output out as the vendor's headers say, with noise in the padding."""
    rows = (y.reshape(1, -1) if y.dim() == 2 else y.flatten(0, 2)).numpy()
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (len(rows), stride // 4), np.int32)
    words[:, : rows.shape[1]] = rows * 4096
    return words.astype("<i4").tobytes()


@pytest.fixture
def exported(tmp_path):
    def forward(m, x):
        hidden = m.a(x).relu()
        pooled = getattr(m, HOSTILE)(hidden.mean((2, 3), keepdim=True))
        return m.fc(hidden.flatten(1)), pooled, hidden, m.b(hidden).permute(0, 2, 3, 1)

    model = Net(forward, a=conv(3), b=conv(8, 5), fc=nn.Linear(8 * 9 * 10, 7), **{HOSTILE: conv(8, 3, 1)})
    step = Preprocess(0.5, 0.25)
    x = step(torch.randint(256, (20, 3, 9, 10)))
    export = bw.export_nnie(model, x[:1], tmp_path, name="3d-net", preprocess=step, calibration=x)
    simulator = Simulator(export.cfg)
    return export, json.loads(export.manifest.read_text()), simulator.run(*next(simulator.calibration_inputs()))


@pytest.mark.parametrize(("compiler", "stride"), [("gcc -std=c99", 0), ("gcc -std=c11", 64), ("g++ -x c++", 0)])
def test_a_c_program_decodes_the_simulators_values(exported, compiler, stride, tmp_path):
    if shutil.which(compiler.split()[0]) is None:
        pytest.skip(f"needs {compiler}")
    _, manifest, outputs = exported
    for name, y in outputs.items():
        (tmp_path / name).write_bytes(padded(y, stride or -(-y.shape[-1] // 4) * 16))
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run([*compiler.split(), "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c"], cwd=tmp_path, check=True)
    got = subprocess.run(["./a.out", str(stride)], cwd=tmp_path, capture_output=True, check=True).stdout
    expected = torch.cat([outputs[each["name"]].flatten() for each in manifest["outputs"]])
    assert np.frombuffer(got, np.float32).tolist() == expected.tolist()
    assert HOSTILE in (tmp_path / "meanings").read_bytes().decode()


def test_the_manifest_and_the_python_decoder(exported):
    export, manifest, outputs = exported
    (image,) = manifest["inputs"]
    assert (image["order"], image["stride"], image["bytes"]) == ("planes of B, G, R", 16, 3 * 9 * 16)
    by_meaning = sorted(manifest["outputs"], key=lambda each: each["meaning"])
    assert [each["name"] for each in by_meaning] == list(export.outputs)
    assert [(x["type"], x["width"], x["stride"]) for x in by_meaning] == [
        ("VEC_S32", 7, 32),
        ("S32", 1, 16),
        ("S32", 10, 48),
        ("S32", 5, 32),
    ]
    for each in manifest["outputs"]:
        y, data = outputs[each["name"]], padded(outputs[each["name"]], each["stride"])
        assert len(data) == each["bytes"]
        assert torch.equal(decode_blob(data, each["shape"]), y)
        assert torch.equal(decode_blob(np.frombuffer(padded(y, 64) * 2, np.uint32), y.shape, 64), torch.cat([y, y]))


def test_the_manifest_keeps_its_first_format(exported):
    stored = json.loads((Path(__file__).parents[1] / "data/manifest_v1.json").read_text())
    assert exported[1] == stored


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((bytes(40), (1, 1, 1, 10)), "has 48 bytes an image, and this has 40"),
        ((b"", (1, 4)), "this has 0"),
        ((bytes(48), (1, 10), 32), "cannot hold 10 words"),
        ((np.zeros(12, np.float32), (1, 10)), "must be bytes"),
        ((bytes(48), (10,)), "with the batch first"),
    ],
)
def test_a_blob_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(bw.BitwrightError, match=message):
        decode_blob(*arguments)


def test_yuv_input_is_modelled_as_opencv_converts_it(tmp_path):
    cv2 = pytest.importorskip("cv2")
    step, model = Preprocess(scale=1), conv(3)
    pixels = torch.randint(256, (20, 3, 8, 6)).repeat_interleave(2, 2).repeat_interleave(2, 3)
    export = bw.export_nnie(model, step(pixels[:1]), tmp_path, preprocess=step, calibration=step(pixels), yuv=True)
    (image,) = json.loads(export.manifest.read_text())["inputs"]
    assert ("[image_type] 3" in export.cfg.read_text(), image["type"], image["bytes"]) == (True, "YVU420SP", 24 * 16)
    simulator = Simulator(export.cfg)
    frame = cv2.cvtColor(pixels[0].permute(1, 2, 0).byte().contiguous().numpy(), cv2.COLOR_RGB2YUV_I420)
    expected = torch.from_numpy(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_I420)).permute(2, 0, 1)
    got = simulator.from_pixels(pixels[:1])[0]
    assert (got == expected).float().mean() > 0.9 > (got == pixels[0]).float().mean()
    assert (got - expected).abs().max() <= 2
    sharp = torch.randint(256, (1, 3, 16, 12))
    assert relative_error(simulator.from_pixels(sharp), sharp.float()) > 0.1
    assert torch.equal(simulator.from_pixels(sharp, quantized=False), sharp.float())
    bw.export_nnie(model, step(pixels[:1]), tmp_path, preprocess=step)  # which knows that cfg as its own


@pytest.mark.parametrize(
    ("shape", "step", "message"),
    [
        ((3, 9, 8), Preprocess(), "even sides"),
        ((1, 8, 8), Preprocess(), "three channels"),
        ((3, 8, 8), None, "preprocess="),
    ],
)
def test_yuv_that_cannot_be_is_refused(shape, step, message, tmp_path):
    with pytest.raises(bw.BitwrightError, match=message):
        bw.export_nnie(conv(shape[0]), torch.rand(1, *shape), tmp_path, preprocess=step, yuv=True)
    assert not list(tmp_path.iterdir())
