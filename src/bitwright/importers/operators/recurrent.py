"""LSTM and GRU, as text recognizers have them. They stay float."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import Ints, RefusedError, operator


def _check(x: Tensor, lengths: Ints | None, is_plain: bool) -> None:
    if not is_plain or any(each != x.shape[0] for each in lengths or ()):
        raise RefusedError("has peepholes, clipping, other activations or uneven lengths. Export it without those")


def _state(given: Tensor | None, x: Tensor, recurrence: Tensor) -> Tensor:
    shape = (recurrence.shape[0], x.shape[1], recurrence.shape[2])
    return x.new_zeros(shape) if given is None else given.expand(shape).contiguous()


@operator("LSTM")
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Ints | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    activations: Any = (),
    clip: float = 0.0,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    is_usual = list(activations) in ([], ["Sigmoid", "Tanh", "Tanh"] * len(weight))
    _check(x, sequence_lens, is_usual and peepholes is None and not (clip or input_forget or layout))

    def reordered(gates: Tensor) -> Tensor:
        first, output, forget, cell = gates.chunk(4)
        return torch.cat([first, forget, cell, output])

    biases = weight.new_zeros(len(weight), 2 * weight.shape[1]) if bias is None else bias
    parameters = [
        reordered(each) for w, r, b in zip(weight, recurrence, biases, strict=True) for each in (w, r, *b.chunk(2))
    ]
    states = [_state(each, x, recurrence) for each in (initial_h, initial_c)]
    trains = torch.is_grad_enabled()  # cuDNN has no backward otherwise
    x = x.flip(0) if direction == "reverse" else x
    y, h, c = torch.lstm(x, states, parameters, True, 1, 0.0, trains, direction == "bidirectional", False)
    y = y.unflatten(2, (len(weight), -1)).transpose(1, 2)
    return [y.flip(0) if direction == "reverse" else y, h, c]


@operator("GRU")
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Ints | None = None,
    initial_h: Tensor | None = None,
    activations: Any = (),
    clip: float = 0.0,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    _check(x, sequence_lens, list(activations) in ([], ["Sigmoid", "Tanh"] * len(weight)) and not (clip or layout))
    biases = weight.new_zeros(len(weight), 2 * weight.shape[1]) if bias is None else bias
    sequences, last = [], []
    for way, h in enumerate(_state(initial_h, x, recurrence)):
        own, recurrent = biases[way].chunk(2)
        (r_update, r_reset, r_new), (b_update, b_reset, b_new) = recurrence[way].chunk(3), recurrent.chunk(3)
        order, steps = -1 if way or direction == "reverse" else 1, []
        for gates in (x @ weight[way].T + own).unbind()[::order]:
            update, reset, new = gates.chunk(3, -1)
            update, reset = F.sigmoid(update + h @ r_update.T + b_update), F.sigmoid(reset + h @ r_reset.T + b_reset)
            new = new + (reset * (h @ r_new.T + b_new) if linear_before_reset else (reset * h) @ r_new.T + b_new)
            steps.append(h := (1 - update) * new.tanh() + update * h)
        sequences.append(torch.stack(steps[::order]))
        last.append(h)
    return [torch.stack(sequences, 1), torch.stack(last)]
