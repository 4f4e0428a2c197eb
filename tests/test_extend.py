"""What the architecture page says can be added in one place. `qat/test_third_target.py` adds a target."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright import extend
from bitwright.graph import ops
from bitwright.io import sources
from bitwright.nnie.lowering import LOWERINGS, Lowering
from bitwright.tuning import finetune
from tests.models import assert_same_state, calibrated, conv, images, photos, unit
from tests.nnie.agreement import check_export
from tests.qat.test_fused import step_both


@pytest.fixture
def with_mish():
    """The three edits that a pointwise op takes, for an exact Mish in place of the built-in one."""

    def mish(net, op, x):  # x * (2 / (1 + sigmoid(-x)^2) - 1)
        square = net.add("Power", net.add("Sigmoid", net.add("Power", x, scale=-1.0)), power=2.0)
        gate = net.add("Power", net.add("Power", square, shift=1.0, power=-1.0), scale=2.0, shift=-1.0)
        return net.add("Eltwise", x, gate, operation="PROD")

    with (
        patch.dict(ops.OPS),
        patch.dict(ops.OPS_BY_FUNCTION),
        patch.dict(ops.OPS_BY_FUNCTION_NAME),
        patch.dict(LOWERINGS),
    ):
        ops._smooth("mish", hidden_layer=True)
        LOWERINGS["mish"] = Lowering(mish, stepwise=True)
        yield


@pytest.mark.usefixtures("with_mish")
def test_a_pointwise_op(target, tmp_path):
    model, x = nn.Sequential(conv(3), nn.Mish(), conv()), images()
    step_both(model, x)
    prepared = calibrated(model, x)
    assert (bw.report(prepared).floats, bw.report(prepared).rows[1].site) == ([], "1: mish")
    if target == bw.NNIE():
        check_export(model, (x,), tmp_path)
    else:
        assert bw.export_onnx(prepared, x, tmp_path / "model.onnx").error < 1e-3


def test_a_pointwise_op_with_an_argument():
    def derivative(arguments, x):
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=arguments["approximate"])

    traits = {
        "function": lambda arguments, x: F.gelu(x, approximate=arguments["approximate"]),
        "derivative": derivative,
    }
    with patch.dict(ops.OPS), patch.dict(ops.OPS_BY_FUNCTION), patch.dict(ops.OPS_BY_FUNCTION_NAME):
        ops._op("gelu", "gelu", {"approximate": "none"}, pointwise=True, **traits)
        step_both(nn.Sequential(conv(3), nn.GELU("tanh"), conv(), nn.GELU(), conv()), images(), target=bw.Int8())


def test_a_model_source(monkeypatch):
    monkeypatch.setattr(sources, "_LOADERS", dict(sources._LOADERS))

    @extend.model_source("width:")
    def load(request):
        return extend.Source(conv(3, int(request.name)), size=(8, 8))

    assert bw.load("width:5").out_channels == 5
    with pytest.raises(bw.BitwrightError, match="width:NAME"):
        bw.load("nothing")


def tuned_with(stage):
    before, extend.STAGES[:] = list(extend.STAGES), [stage]
    try:
        model = bw.prepare(nn.Sequential(conv(3), conv()), photos(1), bw.Int8())
        start = {name: each.clone() for name, each in model.named_parameters()}
        return bw.finetune(model, photos(64), steps=1, progress=False), start, dict(model.named_parameters())
    finally:
        extend.STAGES[:] = before


def test_a_stage_that_helps_is_kept():
    def correct_bias(run):
        batches = run.calibration_batches()
        run.model[1].bias += torch.cat([run.teacher(batch)[0] - run.model(*batch) for batch in batches]).mean((0, 2, 3))

    tuned, start, end = tuned_with(correct_bias)
    assert tuned.error < tuned.calibrated_error
    assert [name for name in start if not torch.equal(start[name], end[name])] == ["1.bias"]


def test_a_stage_that_harms_is_undone():
    tuned, start, end = tuned_with(lambda run: run.model[0].weight.neg_())
    assert tuned.error == tuned.calibrated_error
    assert_same_state(end, start)


def test_a_stage_may_not_change_statistics(monkeypatch):
    monkeypatch.setattr(finetune, "STAGES", [lambda run: run.model[1].running_mean.add_(1)])
    model = bw.prepare(unit(3), photos(1), bw.Int8())
    with pytest.raises(bw.BitwrightError, match="only parameters"):
        bw.finetune(model, photos(16), steps=1, progress=False)
    assert not model[1].running_mean.any()
