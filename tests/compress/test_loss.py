"""Losses over many classes, against plain autograd. Nothing may be lost, and nothing of the logits' size kept."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from tests.compress.test_compiled import peak
from tests.models import relative_error

ROWS, LENGTH, WIDTH, CLASSES = 4, 33, 32, 1001
LOGITS = ROWS * LENGTH * CLASSES * 4  # bytes


def flat(logits, labels, **options):
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1), **options)


LOSSES = {
    "mean": flat,
    "sum": lambda z, y: flat(z, y, reduction="sum") / 100,
    "weighted rows": lambda z, y: (flat(z, y, reduction="none") * torch.arange(y.numel(), device=y.device)).mean(),
    "another ignored": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
    "module, with no cast": lambda z, y: nn.CrossEntropyLoss()(z.flatten(0, 1), y.flatten()),
    "shifted": lambda z, y: flat(z[:, :-1].contiguous(), y[:, 1:].contiguous()),
    "cast, then shifted": lambda z, y: F.cross_entropy(z.float()[:, :-1].reshape(-1, CLASSES), y[:, 1:].flatten()),
    "capped": lambda z, y: flat(torch.tanh(z / 3) * 3, y),
    "smoothed": lambda z, y: flat(z, y, label_smoothing=0.1),
    "weighted classes": lambda z, y: flat(z, y, weight=torch.linspace(1, 2, CLASSES, device=y.device)),
    "classes first": lambda z, y: F.cross_entropy(z.float().transpose(1, 2), y),
    "nll": lambda z, y: F.nll_loss(z.float().log_softmax(-1).flatten(0, 1), y.flatten()),
    "gather": lambda z, y: -F.log_softmax(z.float(), -1).gather(-1, y.clamp(min=0)[..., None]).mean(),
    "with a z-loss": lambda z, y: flat(z, y) + z.float().logsumexp(-1).square().mean(),
}


class Head(nn.Linear):
    def __init__(self, device, bias=True):
        super().__init__(WIDTH, CLASSES, bias, device)
        self.x = torch.randn(ROWS, LENGTH, WIDTH, device=device).mul(4).requires_grad_()
        self.labels = torch.randint(CLASSES, (ROWS, LENGTH), device=device)
        self.labels[0, :5] = -100

    def run(self, loss, block=None, half=False):
        """The loss, and its gradients. The weight's has the noise of its input's codes."""
        with torch.autocast(self.x.device.type, torch.bfloat16, enabled=half), block or nullcontext():
            value = loss(self(self.x * 1), self.labels)
        return value, *torch.autograd.grad(value, [self.x, *self.parameters()])


@pytest.mark.parametrize("half", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_value_and_gradient_stay_and_no_logits_are_kept(device, name, half):
    head, compressor = Head(device), bw.compress_activations(8)
    got, exact = head.run(LOSSES[name], compressor, half), head.run(LOSSES[name], None, half)
    assert got[0].dtype == exact[0].dtype
    assert relative_error(got[0], exact[0]) < (2e-3 if half and "no cast" in name else 1e-6)
    assert relative_error(got[1], exact[1]) < (0.02 if half else 1e-5)
    assert relative_error(got[2], exact[2]) < 0.02
    assert compressor.summary().after < LOGITS / 16 < compressor.summary().before / 4


def test_the_backward_makes_one_tensor_of_the_logits_size(device):
    head, peaks = Head(device, bias=False), []
    head.x, head.labels = head.x.repeat(32, 1, 1).detach().requires_grad_(), head.labels.repeat(32, 1)
    for block in (None, bw.compress_activations(4)):
        head.run(flat, block)
        peaks.append(peak(lambda block=block: head.run(flat, block), device) / (32 * LOGITS))
    assert peaks[1] < 1.7 < 2.9 < peaks[0]  # the CPU works in pieces, of which two are alive


def test_a_tied_weight_by_a_matrix_product():
    head, compressor = Head("cpu", bias=False), bw.compress_activations(8)
    head.forward = lambda x: x @ head.weight.T
    assert relative_error(head.run(flat, compressor)[1], head.run(flat)[1]) < 1e-5
    assert compressor.summary().after < LOGITS / 16


@pytest.mark.parametrize("how", ["retained", "hook", "asked for"])
def test_the_float_logits_still_get_their_gradient(how):
    head, found = Head("cpu"), []
    for block in (nullcontext(), bw.compress_activations(4)):
        with torch.autocast("cpu", torch.bfloat16), block:
            logits = head(head.x).float()
            if how == "hook":
                logits.register_hook(found.append)
            loss = flat(logits, head.labels)
        if how == "hook":
            del logits
            loss.backward()
        elif how == "retained":
            logits.retain_grad()
            loss.backward()
            found.append(logits.grad)
        else:
            found += torch.autograd.grad(loss, logits)
    torch.testing.assert_close(*found)


def test_second_derivatives_and_a_second_backward():
    head, found = Head("cpu"), []
    for block in (nullcontext(), bw.compress_activations(8)):
        with block:
            loss = flat(head(head.x), head.labels)
        (once,) = torch.autograd.grad(loss, head.x, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, head.x, create_graph=True)
        found.append((once, slope, *torch.autograd.grad(slope.square().sum(), head.x)))
    assert max(map(relative_error, *found)) < 1e-4


def test_what_autograd_did_not_save_may_change_before_backward():
    x, queue, labels, found = torch.randn(64, 32, requires_grad=True), torch.randn(32, 256), torch.zeros(64).long(), []
    for block in (nullcontext(), bw.compress_activations(4)):
        with torch.autocast("cpu", torch.bfloat16), block:
            query, keys = x * 1, queue.clone()
            loss = F.cross_entropy(logits := query @ keys, labels)
        for each in (query, keys, logits):
            each.detach().zero_()
        found += torch.autograd.grad(loss, x)
    assert relative_error(*found) < 0.02


def test_a_batch_of_gradients():
    head, found = Head("cpu"), []
    for block in (nullcontext(), bw.compress_activations(4)):
        with block:
            loss = flat(head(head.x), head.labels)
        found += torch.autograd.grad(loss, head.x, torch.tensor([1.0, -2]), is_grads_batched=True)
    torch.testing.assert_close(*found)


def test_logits_of_unknown_origin_stay_exact_and_say_why():
    logits, labels = torch.randn(8, 5000, requires_grad=True), torch.randint(5000, (8,))
    before = logits.detach().clone()
    with bw.compress_activations(2) as compressor:
        loss = F.cross_entropy(logits, labels)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (loss, F.cross_entropy(logits, labels))))
    assert torch.equal(logits, before)
    assert "no Linear" in compressor.summary().reasons["LogSoftmax"]


def test_bad_labels_are_refused_and_no_labels_give_nan_as_in_torch():
    head = Head("cpu")
    with bw.compress_activations(4):
        assert flat(head(head.x), torch.full_like(head.labels, -100)).isnan()
        with pytest.raises(IndexError, match="out of bounds"):
            flat(head(head.x), torch.full_like(head.labels, CLASSES))


@pytest.mark.parametrize("options", [{"exact": ["loss"]}, {"bits": None}], ids=str)
def test_it_can_be_left_to_torch(options):
    head, compressor = Head("cpu"), bw.compress_activations(**options)
    assert all(map(torch.equal, head.run(flat, compressor)[:2], head.run(flat)[:2]))
    assert compressor.summary().after >= LOGITS
