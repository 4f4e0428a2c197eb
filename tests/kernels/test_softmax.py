import pytest
import torch
import torch.nn.functional as F

from bitwright.kernels.softmax import row_logsumexp, softmax_gradient_into


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(5, 9001), (33, 7), (3, 4096)], ids=str)
def test_both_passes_agree_with_autograd(backend_device, shape, dtype):
    x, labels, grad = (torch.randn(shape) * 30).to(dtype), torch.randint(shape[1], shape[:1]), torch.randn(shape[0])
    x[1, :-1], labels[1], labels[2], grad[2] = -torch.inf, shape[1] - 1, -100, 0
    leaf = x.double().requires_grad_()
    F.cross_entropy(leaf, labels, reduction="none").backward(grad.double())
    x, labels, grad = (each.to(backend_device) for each in (x, labels, grad))
    totals = row_logsumexp(x)
    torch.testing.assert_close(totals.cpu(), leaf.logsumexp(1).float())
    softmax_gradient_into(x, x, totals, labels, grad)
    torch.testing.assert_close(x.cpu(), leaf.grad.to(dtype), atol=3e-5, rtol=1e-5 if dtype == torch.float32 else 1e-2)
