"""Each back end's fused pass and its backward, with affine qparams, against the plain-torch steps."""

import pytest
import torch

import bitwright as bw
from bitwright.kernels.backends import forced_backend
from bitwright.kernels.epilogue import BackwardPass, empty_gate, epilogue_into, gate_gradient, unpack_gate
from bitwright.kernels.strides import memory_order

LAYOUTS = {
    "wide": ((2, 128, 3, 4), torch.channels_last),
    "planes": ((2, 3, 8, 8), torch.contiguous_format),
    "channels-last": ((3, 8, 14, 14), torch.channels_last),
    "odd": ((3, 5, 7, 7), torch.contiguous_format),
}


def both_ways(x, other, bias, grad, activation, rounds):
    qparams = bw.Affine().window(x.new_tensor([-1.0, -0.7]).float(), x.new_tensor([1.5, 2.0]).float())
    out, codes, gate = torch.empty_like(x), torch.zeros_like(x, dtype=torch.uint8), empty_gate(x)
    observed, axis = qparams.new_zeros(2, 2), -1 if bias is None else 1
    rows = (0, 1 if rounds else -1, 0)
    epilogue_into(
        out, codes if rounds else None, gate, observed, x, bias, other, qparams, None, axis, *rows, True, *activation
    )
    back = BackwardPass(grad, None, None, gate, None, memory_order(x), 0, 0.0, axis, other is not None)
    sums, *grads = gate_gradient(back)
    return {
        "out": out,
        "codes": codes,
        "flags": unpack_gate(gate, x) & 3,
        "observed": observed,
        "grads": grads,
    }, sums.sum(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("adds", "activation", "rounds"),
    [(True, (None, None), True), (True, (None, None), False), (True, (0.0, None), True), (False, (0.0, 1.0), True)],
    ids=["sum", "unrounded sum", "sum and relu", "capped relu"],
)
def test_back_ends_agree(backend_device, adds, activation, rounds, has_bias, layout, dtype):
    shape, memory = LAYOUTS[layout]
    x, other, grad = (torch.randn(shape).to(backend_device, dtype, memory_format=memory) for _ in range(3))
    given = (
        x,
        other if adds else None,
        torch.randn(shape[1]).to(x.device) if has_bias else None,
        grad,
        activation,
        rounds,
    )
    with forced_backend("reference"):
        expected, expected_sums = both_ways(*given)
    got, sums = both_ways(*given)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    torch.testing.assert_close(sums, expected_sums, rtol=1e-4, atol=1e-4)
    assert 0 < (got["flags"] > 0).float().mean() < 1
