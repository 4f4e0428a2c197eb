"""Attention, checkpointing and whole language models, against plain autograd."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import bitwright as bw
from tests.compress.test_rules import kinds, step
from tests.models import Net, TinyResNet, assert_same_state, images, relative_error

BACKENDS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]


def heads(count, device):
    return (
        torch.randn(2, 64, count, 64).to(device, torch.float32 if device == "cpu" else torch.bfloat16).transpose(1, 2)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["dropout", "padding", "grouped", "repeated"])
def test_attention_with_dropout_masks_and_grouped_keys(device, backend, case):
    if device == "cpu" and (backend not in ("FLASH_ATTENTION", "MATH") or (case, backend) == ("dropout", BACKENDS[0])):
        pytest.skip("only for CUDA")
    if device == "cuda" and (case, backend) in (("padding", BACKENDS[0]), ("grouped", BACKENDS[1])):
        pytest.skip("torch has no such kernel")
    inputs = [heads(4, device), *(heads(1 if case in ("grouped", "repeated") else 4, device) for _ in range(2))]
    mask = (torch.arange(64) < torch.tensor([64, 40]).view(2, 1, 1, 1)).expand(2, 1, 64, 64).contiguous().to(device)

    def attend(q, k, v):
        if case == "repeated":  # as Hugging Face does it
            k, v = (x[:, :, None].expand(2, 1, 4, 64, 64).reshape(2, 4, 64, 64).contiguous() for x in (k, v))
        options = {"dropout": {"dropout_p": 0.3}, "padding": {"attn_mask": mask}, "grouped": {"enable_gqa": True}}
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, v, **options.get(case, {})) * torch.rand(1, device=q.device)

    compressor, after = bw.compress_activations(8), []
    for each in (None, compressor):
        after.append((*step(attend, inputs, each), torch.rand(4, device=device)))
    assert torch.equal(after[1][0], after[0][0])
    assert 1e-3 < max(map(relative_error, after[1][1], after[0][1])) < 0.05
    assert torch.equal(after[1][2], after[0][2])  # backward leaves the generator as it was
    assert "exact" not in kinds(compressor)
    if backend != "MATH":
        assert compressor.summary().after < 1.1 * sum(x.numel() for x in inputs)  # with bounds and scales


@pytest.mark.parametrize("backend", BACKENDS[:3])
@pytest.mark.parametrize("adaptive", [False, True])
def test_the_layer_after_attention_reads_its_second_run(device, backend, adaptive):
    if device == "cpu" and backend != BACKENDS[0]:
        pytest.skip("only for CUDA")
    inputs = [heads(4, device) for _ in range(3)]
    layer, dropout = nn.Linear(256, 8).to(inputs[0]), 0.0 if device == "cpu" else 0.3

    def gradients(block):
        torch.manual_seed(0)
        with block, sdpa_kernel(getattr(SDPBackend, backend)):
            y = F.scaled_dot_product_attention(*(x.requires_grad_() for x in inputs), dropout_p=dropout)
            loss = (layer(y.transpose(1, 2).flatten(2)) * torch.randn(2, 64, 8, device=device)).sum()
        first = torch.autograd.grad(loss, layer.weight, retain_graph=True)  # which never reaches the attention
        return first + torch.autograd.grad(loss, [layer.weight, *inputs])

    compressor, exact = bw.compress_activations(4, adaptive=adaptive), gradients(nullcontext())
    for _ in range(2):
        found = gradients(compressor)
        assert torch.equal(found[0], found[1])
        assert 1e-3 < max(map(relative_error, found, exact)) < 0.05  # the layer's own 4 bits would give 0.08
        assert {line.kept_as for line in compressor.summary().lines if line.op == "Addmm"} == {"computed again"}


def attended(q, k, v):
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def test_only_the_newest_attention_serves_a_layer():
    """Or backward would hold the second runs of all at once."""
    inputs, layer = [heads(4, "cpu").requires_grad_() for _ in range(3)], nn.Linear(256, 8)
    with bw.compress_activations() as compressor:
        kept = [layer(y) for y in [attended(*(x * scale for x in inputs)) for scale in (1, 2, 3)]]
    found = {line.kept_as: line.tensors for line in compressor.summary().lines if line.op == "Addmm"}
    assert (len(kept), found) == (3, {"4 bits": 2, "computed again": 1})


@pytest.mark.parametrize("case", ["written to unseen", "freed parameter", "8 bits"])
def test_the_layer_after_attention_keeps_its_own_codes(case):
    q, k, v = (heads(4, "cpu").requires_grad_() for _ in range(3))
    layer, weights = nn.Linear(256, 8), torch.randn(2, 64, 8)
    k = nn.Parameter(k.detach()) if case == "freed parameter" else k
    with bw.compress_activations(8 if case == "8 bits" else 4):
        y = attended(q, k, v)
        if case == "written to unseen":
            y.data.neg_()
        loss = (layer(y) * weights).sum()
    if case == "freed parameter":  # as FSDP leaves it until its own module's backward
        k.untyped_storage().resize_(0)
    error = relative_error(torch.autograd.grad(loss, layer.weight)[0], weights.flatten(0, 1).T @ y.flatten(0, 1))
    assert error < (0.008 if case == "8 bits" else 0.1)


def test_the_scales_of_keys_do_not_grow_with_the_batch():
    """`MultiheadAttention` puts the tokens outside the batch."""
    inputs = [torch.randn(64, 8, 4, 16).permute(1, 2, 0, 3) for _ in range(3)]
    step(F.scaled_dot_product_attention, inputs, compressor := bw.compress_activations(8))
    assert compressor.summary().after == 3 * (32768 + 512) + 2 * 64 * 8


def test_keys_may_repeat_a_flat_tensor():
    def attend(q, flat):
        return attended(q, *[flat.repeat(8).view(2, 4, 64, 64)] * 2)

    inputs = [heads(4, "cpu"), torch.randn(64 * 64)]
    found, exact = (step(attend, inputs, each)[1] for each in (bw.compress_activations(), None))
    assert max(map(relative_error, found, exact)) < 0.05


def test_a_gate_on_attention_is_a_chain():
    with bw.compress_activations() as compressor:
        kept = attended(*(heads(4, "cpu").requires_grad_() * 1 for _ in range(3)))
        kept = kept * nn.Linear(256, 256)(torch.randn(2, 64, 256)).sigmoid()
    assert "exact" not in kinds(compressor)


@pytest.mark.parametrize("layout", ["tokens outermost", "heads outermost"])
def test_outlier_channels_of_keys_and_values_leave_the_others_accurate(layout):
    q, k, v = (x if layout == "tokens outermost" else x.contiguous() for x in (heads(4, "cpu") for _ in range(3)))
    k[..., 5] += 300  # as a bias does in Qwen2
    v[..., 9] *= 50
    layer = nn.Linear(256, 8)

    def gradients(block):
        with block:
            y = layer(attended(q, k, v.requires_grad_()))
        weight, value = torch.autograd.grad(y, [layer.weight, v], torch.ones_like(y).cumsum(1).sin())
        return weight.view(8, 4, 64)[..., 10:], value

    of_weight, of_value = map(relative_error, gradients(bw.compress_activations()), gradients(nullcontext()))
    assert of_value < 0.05
    assert of_weight < 0.05 or layout == "heads outermost"  # where the layer reads a copy, and has codes of its own


def test_check_shows_what_adaptive_bits_gain(device):
    model, x = nn.ModuleList(nn.Linear(128, 128) for _ in range(2)).to(device), torch.randn(3, 256, 128, device=device)

    def loss():
        return ((model[0](x[0] * 100) + model[1](x[1] * 1)) * x[2]).sum()

    fixed, adaptive = (1 - bw.compress_activations(adaptive=each).check(model, loss).cosine for each in (False, True))
    assert adaptive < fixed / 10


def test_multihead_attention_with_dropout(device):
    layer = nn.MultiheadAttention(64, 2, dropout=0.3, batch_first=True).to(device)
    model, x = Net(lambda m, x: m.layer(x, x, x, need_weights=False)[0], layer=layer), torch.randn(4, 64, 64).to(device)
    compressor = bw.compress_activations(8)
    assert 1e-3 < max(map(relative_error, step(model, [x], compressor)[1], step(model, [x])[1])) < 0.04
    assert "exact" not in kinds(compressor)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_outlier_channels_and_tokens_do_not_drown_the_rest(device, norm):
    x = torch.randn(2, 128, 192)
    x[..., 7] = x[..., 7] * 5 + 40
    x[:, 0, 100] = 20000
    model = nn.Sequential(norm(192), nn.Linear(192, 192)).to(device)
    got, exact = (step(model, [x.to(device)], each)[1] for each in (bw.compress_activations(4), None))
    assert max(map(relative_error, got, exact)) < 0.2


@pytest.mark.parametrize("reentrant", [False, True])
def test_segments_inputs_are_compressed_only_if_asked(device, reentrant):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(3))).to(device)
    x, table, found = torch.randn(256, 128).to(device), torch.randn(256, 128).to(device), {}
    for asked in (None, False, True):
        compressor = None if asked is None else bw.compress_activations(4, checkpoint_inputs=asked)
        model.zero_grad()
        with compressor or nullcontext():
            y = x.clone().requires_grad_()
            for layer in model:
                y = checkpoint(lambda y, table, layer=layer: layer(y) + table, y, table, use_reentrant=reentrant)
        y.square().sum().backward()
        found[asked] = torch.cat([each.grad.flatten() for each in model.parameters()]), compressor
    assert torch.equal(found[False][0], found[None][0])
    assert "checkpoint_inputs=True" in found[False][1].summary().reasons["checkpoint"]
    assert 1e-5 < relative_error(found[True][0], found[None][0]) < 0.01
    assert found[True][1].summary().after - table.nbytes < 0.3 * 3 * x.nbytes


def test_autocasts_copies_of_frozen_weights_are_not_kept(device):
    layer, x = nn.Linear(128, 128).requires_grad_(False).to(device), torch.randn(128, 128).to(device)
    with torch.autocast(device, torch.bfloat16):
        compressor = bw.compress_activations(1)
        (y, got), (_, exact) = step(layer, [x], compressor), step(layer, [x])
    assert torch.equal(got[0], exact[0])
    assert y.grad_fn.name() == "AddmmBackward0"
    assert compressor.summary().after == 0


SIZES = {"vocab_size": 1003, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32}
FAMILIES = {"gpt2": {}, "llama": GROUPED, "qwen3": GROUPED, "gemma2": GROUPED, "gpt_neox": {"intermediate_size": 256}}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_faces_models(device, family, attention):
    transformers = pytest.importorskip("transformers")
    if (family, attention) == ("gemma2", "sdpa"):
        pytest.skip("it caps attention's scores, which no fused kernel does")
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device).train()
    tokens = torch.randint(3, 1003, (2, 64)).to(device)
    tokens[1, 50:] = 0

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return model(tokens, attention_mask=tokens != 0, labels=tokens.where(tokens != 0, -100)).loss

    found = bw.compress_activations(4).check(model, loss)
    assert 0.99 < found.cosine < 1
    assert found.saving > (7 if device == "cpu" else 4), found


def test_a_check_gives_the_cosine_and_changes_nothing(device):
    model, x = nn.Sequential(TinyResNet(), nn.Dropout()).to(device), images(8, 32, device)
    model(x).sum().backward()
    before, grads, compressor = (
        copy.deepcopy(model.state_dict()),
        [p.grad for p in model.parameters()],
        bw.compress_activations(1, seed=0),
    )
    torch.manual_seed(1)
    found, drawn = compressor.check(model, lambda: model(x).square().sum()), torch.rand(4, device=device)
    assert_same_state(model.state_dict(), before)
    assert all(p.grad is grad for p, grad in zip(model.parameters(), grads, strict=True))
    torch.manual_seed(1)
    assert torch.equal(torch.rand(4, device=device), drawn)
    both = []
    for block in (nullcontext(), compressor):
        torch.manual_seed(1)
        with block:
            loss = model(x).square().sum()
        both.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]))
    assert found.cosine == pytest.approx(float(F.cosine_similarity(*both, 0)), abs=1e-4)
    assert found.saving == compressor.summary().before / compressor.summary().after
    assert f"{found.cosine:.4f}" in str(found)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda m: m, "a model and a function"),
        (lambda m: lambda: m(torch.ones(3, 4)), "one number"),
        (lambda m: lambda: torch.ones(1, requires_grad=True).sum(), "no trainable parameter"),
        (lambda m: lambda: m(torch.ones(4)).sum() * 0, "zero or not finite"),
    ],
)
def test_a_check_refuses_what_is_no_loss(loss, cause):
    model = nn.Linear(4, 4)
    with pytest.raises(bw.BitwrightError, match=cause):
        bw.compress_activations().check(model, loss(model))
    assert model.weight.grad is None


def test_a_step_leaves_no_garbage_and_the_collector_as_it_was():
    model, x, compressor = (
        nn.TransformerEncoderLayer(64, 2, 128, activation="gelu"),
        torch.randn(32, 4, 64),
        bw.compress_activations(),
    )
    step(model, [x], compressor)
    threshold = gc.get_threshold()
    gc.collect()
    step(model, [x], compressor)
    assert (gc.collect(), gc.get_threshold()) == (0, threshold)
