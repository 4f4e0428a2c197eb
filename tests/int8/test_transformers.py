"""Attention, masks, embeddings and residual streams, against the float model and onnxruntime."""

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import bitwright as bw
from bitwright.int8.session import Session
from bitwright.tuning.mixed_precision import benefits_of_widening
from tests.models import NOISE, Net, calibrated, conv, gradients, images, loss_of, relative_error
from tests.qat import test_compile, test_fused

INT8 = {"target": bw.Int8()}


def padded(count=4, length=9):
    mask = torch.arange(length) < torch.arange(length, length - count, -1)[:, None]
    return {"input_ids": torch.randint(1, 50, (count, length)), "attention_mask": mask.long()}


def small_gpt2(attention):
    sizes = {"vocab_size": 50, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("attention", ["eager", pytest.param("sdpa", marks=pytest.mark.thorough)])
def test_a_causal_file_is_exactly_causal_at_any_length(tmp_path, attention):
    original, example = small_gpt2(attention), padded()
    model = calibrated(original, example, **INT8)
    export = bw.export_onnx(model, example, tmp_path / "model.onnx", output_names=["logits"])
    assert (export.integer_layers, export.float_layers) == (5, 0)
    assert export.dynamic_axes["input_ids"] == {0: "batch", 1: "length"}
    assert list(export.dynamic_axes["attention_mask"]) == [0, 1]
    graph = onnx.load(export.path).graph
    assert [each.name for each in graph.output] == ["logits"]
    assert max(torch.Size(x.dims).numel() for x in graph.initializer if x.data_type == x.FLOAT) <= 64

    session, batch = Session(export.path), padded(3, 14)
    (logits,) = session(list(batch.values()))
    assert (
        relative_error(logits, model(**batch).logits) < NOISE < relative_error(logits, original(**batch).logits) < 0.1
    )
    batch["input_ids"][:, 6:] = 3
    (changed,) = session(list(batch.values()))
    assert (torch.equal(changed[:, :6], logits[:, :6]), torch.equal(changed, logits)) == (True, False)


def attention_by_hand(masked):
    def forward(m, x, allowed):
        scores = m.q(x) @ m.k(x).transpose(1, 2)
        return x + m.out(masked(scores, allowed).softmax(-1) @ m.v(x))

    return Net(forward, **{name: nn.Linear(8, 8) for name in ("q", "k", "v", "out")})


def after_a_layer(function):
    return lambda: Net(lambda m, x, mask: function(m.fc(x), mask), fc=nn.Linear(8, 6))


MASKED = {
    "attention": lambda: attention_by_hand(torch.add),
    "policy": after_a_layer(lambda x, mask: (x + mask).softmax(-1)),
    "graph attention": after_a_layer(lambda x, mask: F.leaky_relu(x + mask).softmax(-1)),
    "maximum": after_a_layer(lambda x, mask: (x + mask).amax(-1)),
    "gate": after_a_layer(lambda x, mask: (x + mask).sigmoid()),
}


@pytest.mark.parametrize("size", [1e4, torch.finfo().max, torch.inf])
@pytest.mark.parametrize("kind", MASKED)
def test_a_mask_is_never_rounded(kind, size):
    original, inputs = MASKED[kind](), (torch.randn(4, 6, 8), torch.full((4, 6, 6), -size).triu(1))
    model = calibrated(original, inputs, **INT8).eval()
    assert relative_error(model(*inputs), original(*inputs)) < 0.02
    assert min(row.low for row in bw.report(model).rows) > -10


def pooled(masking):
    return Net(
        lambda m, x: m.b(F.max_pool2d(masking(m.a(x), torch.ones(8, 16, 16).tril() == 0), 16)), a=conv(3), b=conv()
    )


def test_a_constant_mask_before_a_pool_is_kept_if_it_is_filled_in():
    original, x = pooled(lambda x, hidden: x.masked_fill(hidden, -1e9)), images()
    assert relative_error(calibrated(original, x, **INT8).eval()(x), original(x)) < 0.02


@pytest.mark.parametrize("size", [1e3, torch.inf])
def test_a_mask_that_the_graph_does_not_show_is_named(size):
    original = pooled(lambda x, hidden: x + torch.where(hidden, -size, 0.0))
    with pytest.warns(bw.BitwrightWarning, match="If it holds a mask"):
        calibrated(original, images(), **INT8)
    calibrated(original, images())  # NNIE has no float to offer


def test_outliers_in_a_residual_stream_are_not_rounded():
    layer, x = (
        nn.TransformerEncoderLayer(16, 2, 32, 0.0, norm_first=True, batch_first=True).eval(),
        torch.randn(4, 6, 16),
    )
    layer.linear2.bias.data[0] = 1000
    model = calibrated(layer, x, **INT8)
    assert relative_error(model(x)[..., 1:], layer(x)[..., 1:]) < 0.02
    assert [row.site.split(":")[0] for row in bw.report(model).rows] == ["self_attn"] * 4 + ["linear1", "linear2"]


def test_a_cnn_before_a_transformer_keeps_its_integer_sums():
    def forward(m, x):
        y = m.a(x)
        return m.encoder(m.patches(F.relu(y + m.b(y))).flatten(2).permute(2, 0, 1))

    parts = {
        "a": conv(3),
        "b": conv(),
        "patches": nn.Conv2d(8, 8, 4, 4),
        "encoder": nn.TransformerEncoderLayer(8, 2, 8),
    }
    sites = [row.site for row in bw.report(bw.prepare(Net(forward, **parts), images(), bw.Int8())).rows]
    assert [each for each in sites if "add" in each or "output" in each] == [f"(model): add, input {n}" for n in (0, 1)]


PADDING = torch.arange(7) >= torch.tensor([[7], [5], [2]])


@pytest.mark.parametrize(
    ("built", "called"),
    [
        ({}, {}),
        ({"kdim": 4, "vdim": 4, "bias": False}, {"key_padding_mask": PADDING, "average_attn_weights": False}),
        ({}, {"attn_mask": torch.ones(5, 7).triu(1) > 0, "key_padding_mask": PADDING, "need_weights": False}),
        ({}, {"attn_mask": torch.arange(6 * 5 * 7.0).sin().reshape(6, 5, 7)}),
        ({"batch_first": True}, {"attn_mask": torch.ones(5, 7).triu(1) > 0, "is_causal": True, "need_weights": False}),
        ({"unbatched": True}, {"key_padding_mask": PADDING[1]}),
    ],
)
def test_multi_head_attention_is_torchs_in_float_and_has_four_rounded_layers(built, called):
    options = {name: each for name, each in built.items() if name != "unbatched"}
    original = Net(lambda m, q, k: m.attention(q, k, k, **called), attention=nn.MultiheadAttention(8, 2, **options))
    inputs = torch.randn(5, 3, 8), torch.randn(7, 3, built.get("kdim", 8))
    inputs = tuple(x[:, 0] if "unbatched" in built else x.transpose(0, int("batch_first" in built)) for x in inputs)
    for x in original.parameters():
        x.data.normal_(std=0.3)
    model, expected = calibrated(original, inputs, **INT8), original(*inputs)
    with bw.float_mode(model):
        got = model(*inputs)
    for each in (got, expected):
        loss_of(each).backward()
    torch.testing.assert_close((got, gradients(model)), (expected, gradients(original)))
    assert NOISE < relative_error(model(*inputs)[0], expected[0]) < 0.05
    assert len(bw.report(model).rows) == 4


def test_what_stays_float_is_reported():
    parts = {"attention": nn.MultiheadAttention(8, 2, add_bias_kv=True), "words": nn.Embedding(9, 8, max_norm=1.0)}
    model = Net(lambda m, ids: m.fc(m.attention(x := m.words(ids), x, x)[0]), **parts, fc=nn.Linear(8, 2))
    floats = dict(bw.report(bw.prepare(model, torch.ones(3, 2).long(), bw.Int8())).floats)
    assert ("inside one op" in floats["attention"], "words" in floats) == (True, True)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    parts = {"patches": nn.Conv2d(3, 8, 4, 4), "layer": layer, "kinds": nn.Embedding(2, 8)}

    def forward(m, x):
        tokens = m.patches(x).flatten(2).transpose(1, 2)
        return m.layer(tokens + m.kinds(torch.arange(tokens.shape[1], device=x.device) % 2)).mean(1)

    return Net(forward, **parts)


def test_it_trains_fused_as_in_the_reference(device):
    test_fused.step_both(encoder().to(device), images(3, 8, device), **INT8)


def test_it_compiles():
    model = calibrated(encoder(), x := images(3, 8), **INT8).train()
    torch.compiler.reset()
    test_compile.assert_trains_like_eager(model, x, fullgraph=True, backend="aot_eager")


def test_an_embedding_rounds_as_its_table_would():
    original = nn.Sequential(nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 2))
    original[0].weight.data *= torch.logspace(-2, 2, 20)[:, None]
    ids, table = torch.randint(20, (5, 7)), original[0].weight.detach()
    model, scales = calibrated(original, ids, **INT8), (table.abs().amax(1) / 127).clamp(min=1e-9)
    expected = torch.fake_quantize_per_channel_affine(table, scales, torch.zeros(20).int(), 0, -127, 127)
    torch.testing.assert_close(model[0](ids), expected[ids])
    assert torch.equal(calibrated(original, ids, **INT8, overrides={"0": None})[0](ids), table[ids])


def test_image_sizes_can_be_free_and_ports_named(tmp_path):
    model, path = calibrated(encoder().eval(), x := images(4, 8), **INT8), tmp_path / "model.onnx"
    bad = {"of \\['input'\\]": {"input_names": ["a", "b"]}, "one of the inputs: input": {"dynamic_axes": {"x": [2]}}}
    bad |= {"from 0 to 3": {"dynamic_axes": {"input": [4]}}, "share a name": {"output_names": ["input"]}}
    for message, options in bad.items():
        with pytest.raises(bw.BitwrightError, match=message):
            bw.export_onnx(model, x, path, **options)
    export = bw.export_onnx(model, x, path, input_names=["image"], dynamic_axes={"image": {2: "height", 3: "width"}})
    other = torch.randn(2, 3, 13, 22)
    assert (export.integer_layers, export.dynamic_axes) == (7, {"image": {0: "batch", 2: "height", 3: "width"}})
    assert relative_error(Session(path)([other])[0], model(other)) < NOISE


def test_a_length_that_the_model_fixes_stays_fixed_unless_it_was_asked_for(tmp_path):
    ids, path = torch.randint(9, (4, 3)), tmp_path / "model.onnx"
    model = calibrated(nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 2)), ids, **INT8)
    assert bw.export_onnx(model, ids, path).dynamic_axes == {"input": {0: "batch"}}
    with pytest.raises(bw.BitwrightError, match="fewer dynamic_axes"):
        bw.export_onnx(model, ids, path, dynamic_axes={"input": [1]})


def test_sequences_may_come_first(tmp_path):
    parts = {"words": nn.Embedding(9, 8), "layer": nn.TransformerEncoderLayer(8, 2, 8)}
    model = Net(lambda m, ids, padding: m.layer(m.words(ids), src_key_padding_mask=padding), **parts).eval()
    model = calibrated(model, inputs := (torch.randint(9, (7, 3)), PADDING), **INT8)
    axes = {"input0": {0: "L", 1: "B"}, "input1": {0: "B", 1: "L"}}
    export = bw.export_onnx(model, inputs, tmp_path / "model.onnx", dynamic_axes=axes)
    other = inputs[0][:4, :2], PADDING[1:, :4]
    assert export.dynamic_axes == axes
    assert relative_error(Session(export.path)(other)[0], model(*other)) < NOISE


def test_a_branch_on_the_length_keeps_it_fixed(tmp_path):
    def forward(m, ids):
        x = m.words(ids)
        return m.fc(x.flip(1) if ids.shape[1] > 16 else x)

    model = calibrated(
        Net(forward, words=nn.Embedding(9, 4), fc=nn.Linear(4, 2)), ids := torch.randint(9, (4, 6)), **INT8
    )
    assert bw.export_onnx(model, ids, tmp_path / "model.onnx").dynamic_axes == {"input": {0: "batch"}}


def test_a_file_whose_outputs_have_other_shapes_at_other_sizes_is_refused(tmp_path):
    model = Net(lambda m, x: F.avg_pool2d(m.a(x), 2) if x.shape[2] % 16 == 0 else m.a(x), a=conv(3))
    with pytest.raises(bw.BitwrightError, match=r"At size \[1, 3, 16, 8\]"):
        bw.export_onnx(
            calibrated(model, x := images(2, 8), **INT8), x, tmp_path / "a.onnx", dynamic_axes={"input": [2]}
        )


def test_an_embedding_with_a_computed_table_stays_float():
    class WithPrompts(nn.Embedding):
        def forward(self, ids):
            return F.embedding(ids, torch.cat([self.weight[:5], 2 * self.weight[5:]]))

    original, ids = nn.Sequential(WithPrompts(9, 4), nn.Linear(4, 2)), torch.randint(9, (4, 6))
    model = calibrated(original, ids, **INT8)
    assert (torch.equal(model[0](ids), original[0](ids)), "0" in dict(bw.report(model).floats)) == (True, True)


def test_attention_may_be_called_more_or_less_often_than_on_the_example():
    def forward(m, x, count):
        for _ in range(count):
            x = x + m.attention(x, x, x)[0]
        return m.fc(x)

    original, x = Net(forward, attention=nn.MultiheadAttention(8, 2), fc=nn.Linear(8, 2)), torch.randn(5, 3, 8)
    model = calibrated(original, (x, 2), **INT8).eval()
    assert all(NOISE < relative_error(model(x, count), original(x, count)) < 0.1 for count in (1, 3))


def test_any_one_layer_can_be_widened():
    model = bw.prepare(nn.TransformerEncoderLayer(8, 2, 16).eval(), x := torch.randn(4, 4, 8), bw.Int8())
    assert set(benefits_of_widening(model, [x])) == {frozenset([name]) for name in ("self_attn", "linear1", "linear2")}


def test_nnie_leaves_attention_whole():
    floats = [label for label, _ in bw.report(bw.prepare(encoder(), images(2, 8))).floats if "self_attn" in label]
    assert floats == ["layer.self_attn: multi_head_attention_forward", "layer.self_attn", "layer.self_attn.out_proj"]
