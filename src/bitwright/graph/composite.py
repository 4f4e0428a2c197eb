"""Calls that hide Linear layers, spelled out so that those can be planned: multi-head attention, and `addmm`.

Each function takes `run`, which makes a call as if the model had, and then the arguments of the call that it replaces.
It returns None for a form that it leaves whole. Only `linear` is in the op table, so no other call's number shifts.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Run = Callable[..., Any]
_ATTENTION = {name: each.default for name, each in inspect.signature(F.multi_head_attention_forward).parameters.items()}


def _addmm(run: Run, input: Tensor, mat1: Tensor, mat2: Tensor, **factors: Any) -> Tensor | None:
    """GPT-2's layers are this, with their weights transposed."""
    return None if factors or input.shape != mat2.shape[1:] else run(F.linear, mat1, mat2.t(), input)


def _multi_head_attention(run: Run, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None] | None:
    given = {**_ATTENTION, **dict(zip(_ATTENTION, args, strict=False)), **kwargs}
    masks, bias = (given["attn_mask"], given["key_padding_mask"]), given["in_proj_bias"]
    adds_keys = given["add_zero_attn"] or any(given[name] is not None for name in ("bias_k", "static_k", "static_v"))
    if adds_keys or (given["is_causal"] and masks[0] is None):  # torch refuses the second
        return None
    is_packed = not given["use_separate_proj_weight"]
    weights = given["in_proj_weight"].chunk(3) if is_packed else [given[f"{each}_proj_weight"] for each in "qkv"]
    inputs, biases = [given[name] for name in ("query", "key", "value")], [None] * 3 if bias is None else bias.chunk(3)
    q, k, v = [run(F.linear, *each) for each in zip(inputs, weights, biases, strict=True)]
    wanted = None if not given["need_weights"] else "mean" if given["average_attn_weights"] else "all"
    dropout = given["dropout_p"] if given["training"] else 0.0
    y, shares = run(attend, q, k, v, given["num_heads"], *masks, dropout, wanted)
    return run(F.linear, y, given["out_proj_weight"], given["out_proj_bias"]), shares


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None,
    padding: Tensor | None,
    dropout: float,
    wanted: str | None,
) -> tuple[Tensor, Tensor | None]:
    """Attend with projections of shape (length, batch, width) or (length, width). Return the weights if `wanted`."""
    shape, is_batch = q.shape, q.dim() == 3
    q, k, v = [x.reshape(x.shape[0], -1, heads, shape[-1] // heads).permute(1, 2, 0, 3) for x in (q, k, v)]
    if mask is not None:
        mask = _additive(mask, q).reshape(-1, heads if mask.dim() == 3 else 1, q.shape[2], k.shape[2])
    if padding is not None:
        padding = _additive(padding, q).reshape(q.shape[0], 1, 1, k.shape[2])
        mask = padding if mask is None else mask + padding
    if wanted is None:
        y, shares = F.scaled_dot_product_attention(q, k, v, mask, dropout), None
    else:
        scores = q * q.shape[-1] ** -0.5 @ k.transpose(2, 3)
        shares = (scores if mask is None else scores + mask).softmax(-1)
        shares = F.dropout(shares, dropout) if dropout else shares
        y, shares = shares @ v, shares.mean(1) if wanted == "mean" else shares
        shares = shares if is_batch else shares[0]
    return y.permute(2, 0, 1, 3).contiguous().view(shape), shares


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """A boolean mask is True where attention is forbidden."""
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


COMPOSITES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
    F.multi_head_attention_forward: _multi_head_attention,
}
COMPOSITES_BY_NAME = {function.__name__: each for function, each in COMPOSITES.items()}  # for Dynamo
