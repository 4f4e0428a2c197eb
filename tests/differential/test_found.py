"""Faults that random networks have found, each as its smallest network. Those of lowerings are in `tests/nnie`."""

import textwrap

import pytest

from tests.differential.case import Case, Options
from tests.differential.checks import judge, missing_for


def assert_passes(name, forward, shapes, seed=0, outcome="agreed", causes=(), override="", **members):
    if missing := missing_for(name):
        pytest.skip(f"needs {', '.join(missing)}")
    body = ["super().__init__()", *(f"self.{key} = nn.{source}" for key, source in members.items())]
    methods = f"def __init__(self):\n    {'; '.join(body)}\ndef forward(self, x, other=None):\n    {forward}\n"
    source = "class Net(nn.Module):\n" + textwrap.indent(methods, "    ")
    verdict = judge(name, Case(source, tuple(shapes), seed, Options(override=override), causes))
    assert verdict.outcome == outcome, verdict


CONV, IMAGE = "Conv2d(4, 4, 3, padding=1)", [(4, 9, 10)]


def test_fusion_leaves_the_callers_tensor_unrounded():
    assert_passes("fused/int8", "x.relu_(); return self.conv(x)", IMAGE, conv=CONV)


def test_fusion_observes_a_rectified_slice_as_it_was_rounded():
    forward = "y = self.conv0(x)[:, :, 1:]; y.relu_(); return self.conv9(y)"
    assert_passes("fused/int8", forward, [(1, 5, 7)], 548, conv0="Conv2d(1, 8, 3, 1, 1)", conv9="Conv2d(8, 8, 5, 1, 2)")


@pytest.mark.parametrize("second", ["x.abs()", "x[:, :, :]", "x.clone()"])
def test_an_output_that_needs_no_layer_is_announced(second):
    assert_passes("files/nnie", f"return self.conv(x), {second}", IMAGE, conv=CONV)


@pytest.mark.parametrize("passed_on", ["other.clone()", "other.view_as(other)"])
def test_an_input_that_no_layer_reads_is_left_out(passed_on):
    assert_passes("opencv/nnie", f"return {passed_on}, self.conv(x)", IMAGE * 2, conv=CONV)


def test_a_norm_that_needs_a_batch_is_refused_for_that():
    layers = {"linear": "Linear(360, 12)", "norm": "BatchNorm1d(12, track_running_stats=False)"}
    assert_passes("files/nnie", "return self.norm(self.linear(x.flatten(1)))", IMAGE, outcome="refused", **layers)


def test_a_concat_before_an_activation_rounds_as_in_training():
    forward = "return self.conv(F.leaky_relu(torch.cat([x, x], 1), 0.1))"
    assert_passes("files/nnie", forward, [(1, 5, 12)], conv="Conv2d(2, 6, 1)")


def test_relu6_after_a_concat_leaves_the_negative_side_out_of_its_range():
    forward = "y = self.conv(x); return F.relu6(torch.cat([y, y - 40], 2))"
    assert_passes("files/nnie", forward, IMAGE, conv=CONV)


def test_a_max_pool_with_gaps_does_not_take_its_inputs_range():
    forward = "return 1 - F.max_pool2d(self.conv(x).relu(), 1, 9)"
    assert_passes("files/nnie", forward, IMAGE, conv=CONV)


def test_a_resized_map_can_be_viewed():
    forward = "return F.interpolate(self.conv(x), scale_factor=2, mode='bicubic').view(-1, 8, 45, 4)"
    assert_passes("fused/nnie", forward, IMAGE, conv=CONV)


def test_an_operand_may_share_memory_with_the_tensor_that_is_written():
    forward = "a, b = self.conv(x).tanh().clone().split([2, 2], 1); a = a.view_as(a); a -= b; return a"
    assert_passes("files/nnie", forward, IMAGE, conv=CONV)


def test_a_small_layer_after_a_softmax_is_the_network_if_there_is_no_other():
    assert_passes("rounded/int8", "return -self.conv(x.softmax(1))", IMAGE, conv="Conv2d(4, 8, 1)")


def test_onnx_export_of_a_model_that_writes_into_its_input():
    assert_passes("onnxruntime/int8", "x += x; return self.conv(x)", IMAGE, conv=CONV)


@pytest.mark.parametrize(
    "pool",
    ["AvgPool2d(2, ceil_mode=True)", "AvgPool2d(3, 2, 1, ceil_mode=True)", "MaxPool2d(2, 3, (0, 1), ceil_mode=True)"],
)
def test_onnxruntime_pools_in_ceil_mode_as_torch_does(pool, capfd):
    assert_passes("onnxruntime/int8", "return self.pool(self.conv(x))", IMAGE, conv=CONV, pool=pool)
    assert "shape" not in capfd.readouterr().err


def test_onnxruntime_leaves_a_float_layer_after_a_view_in_float():
    forward = "return self.last(self.kept(self.conv(x).transpose(2, 3)))"
    assert_passes("onnxruntime/int8", forward, IMAGE, override="kept", conv=CONV, kept=CONV, last=CONV)


def test_a_concatenation_before_a_relu6_rounds_in_neither_training_nor_the_simulator():
    assert_passes("files/nnie", "return F.hardtanh(torch.cat([self.conv(x), x], 1), 0.0, 1.5)", IMAGE, conv=CONV)


@pytest.mark.parametrize(
    "forward",
    [
        "return self.conv(F.hardsigmoid(self.conv(x)).softmax(3))",
        "return F.adaptive_max_pool2d(self.conv(x), 1)",
        "y = self.conv(x) * 2; F.relu6(F.dropout(y, 0.2, False), inplace=True); return y",
    ],
)
def test_onnxruntime_follows_softmax_global_maxima_and_writes_through_idle_dropout(forward):
    assert_passes("onnxruntime/int8", forward, IMAGE, conv=CONV)


def test_a_clamp_has_one_gradient_at_zero_fused_or_not():
    assert_passes("fused/int8", "return F.hardswish(self.conv(x)).clamp(0, 2)", IMAGE, conv=CONV)


@pytest.mark.parametrize("check", ["fused/nnie", "fused/int8", "finely_rounded/nnie", "finely_rounded/int8"])
@pytest.mark.parametrize("clamp", ["clamp(min=0)", "clamp_min(0)", "clamp_(min=0)", "clamp(0, 2)"])
def test_a_clamps_result_may_be_overwritten(check, clamp):
    assert_passes(check, f"return F.hardswish(self.conv(x).{clamp}, inplace=True)", IMAGE, conv=CONV)


def test_integers_may_be_clamped():
    forward = "y = self.conv(x); return self.conv(y), (y > 0).long().clamp(min=0) * 1.0"
    assert_passes("fused/nnie", forward, IMAGE, conv=CONV)


def test_an_output_that_cancels_is_not_taken_for_a_wrong_export():
    forward = "y = self.conv(x); return y, (y - y.mean(3, keepdim=True)).mean(3, keepdim=True)"
    assert_passes("files/nnie", forward, IMAGE, conv=CONV)


def test_onnxruntime_neither_rounds_another_output_nor_merges_unlike_quantizers():
    forward = "y = self.norm(x); return y, F.avg_pool2d(self.act(self.conv(y.transpose(2, 3))), 1)"
    assert_passes("onnxruntime/int8", forward, IMAGE, override="act", norm="BatchNorm2d(4)", conv=CONV, act="ReLU()")
