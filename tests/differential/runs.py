"""Run a model so that all that a caller could see of it can be compared."""

import torch
from torch import nn

import bitwright as bw


def _as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


@torch.no_grad()
def run(model, inputs):
    """Return the outputs, and the inputs as the model left them."""
    given = [x.clone() for x in inputs]
    return _as_list(model(*given)), given


def backward(model, inputs):
    """Return the outputs, the inputs as the model left them, and all gradients, by name."""
    model.zero_grad()
    leaves = [x.clone().requires_grad_() for x in inputs]
    given = [x.clone() for x in leaves]  # a leaf cannot be written to
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # for dropout
        outputs = _as_list(model(*given))
    found = named(outputs, given)
    # Each element has another weight, so that a gradient in the wrong place shows.
    sum((y * (torch.arange(y.numel()) + 1.0).sin().reshape(y.shape)).sum() for y in outputs).backward()
    found.update({f"gradient of input {index}": x.grad for index, x in enumerate(leaves)})
    return found | {f"gradient of {name}": each.grad for name, each in model.named_parameters()}


def named(outputs, given=()):
    found = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
    return found | {f"input {index} afterwards": x.detach() for index, x in enumerate(given)}


def in_training(model, options):
    """Put a float model in the mode that `.train()` means for a prepared one."""
    model.train()
    for module in model.modules():
        if options.batchnorm == "frozen" and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.eval()
    return model


def target_for(case, name):
    options = case.options
    return bw.NNIE(options.bits) if name == "nnie" else bw.Int8(options.per, options.reduce_range)


def prepared(case, target, *, fuse=True, batches=None):
    """Return the case's model, prepared and calibrated."""
    options, overrides = case.options, {}
    if options.override and type(target) in (bw.NNIE, bw.Int8):
        overrides[options.override] = bw.NNIE(24 - target.bits) if isinstance(target, bw.NNIE) else None
    settings = {"overrides": overrides, "batchnorm": options.batchnorm, "ranges": options.ranges, "fuse": fuse}
    model = bw.prepare(case.model(), case.inputs(), target, **settings)
    bw.calibrate(model, batches or [case.inputs()])
    return model
