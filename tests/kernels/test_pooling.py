import pytest
import torch
import torch.nn.functional as F

from bitwright.runtime.fused_autograd import MaxPool


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("window", "ceil_mode"),
    [([3, 3, 2, 2, 1, 1], False), ([3, 2, 2, 3, 0, 1], True), ([5, 5, 1, 1, 2, 2], False), ([2, 2, 2, 2, 0, 0], False)],
)
def test_max_pool_equals_torchs_with_ties(backend_device, layout, window, ceil_mode):
    x = torch.randint(-3, 2, (2, 6, 9, 4)).float().to(backend_device).contiguous(memory_format=layout).requires_grad_()
    expected = F.max_pool2d(x, window[:2], window[2:4], window[4:], ceil_mode=ceil_mode)
    got, grad = MaxPool.apply(x, window, list(expected.shape[2:])), torch.randn_like(expected)
    assert torch.equal(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (got, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_max_pool_on_several_threads_passes_nan_and_infinity_on(layout, dtype):
    x = torch.randn(4, 35, 33, 31, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0, 0, :4, :4], x[1, 1, 5, 5], x[2, 2, 7, 7] = -torch.inf, torch.nan, torch.inf
    x = x.contiguous(memory_format=layout).requires_grad_()
    expected, got = F.max_pool2d(x, 3, 2, 1), MaxPool.apply(x, [3, 3, 2, 2, 1, 1], [17, 16])
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    grad = torch.randint_like(expected, 8)
    assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (got, expected)))
