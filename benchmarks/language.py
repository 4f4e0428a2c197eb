"""Fine-tune DistilBERT in float and with compressed activations. Run: python -m benchmarks.language

The task is to fill in masked words of Python's reference manual, which ships with Python. Both runs get the same
batches, masks and dropout.
"""

import argparse
import contextlib
import copy
import statistics
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM, AutoTokenizer

import bitwright as bw

from .timing import default_device, describe, print_row

MODEL = "distilbert/distilbert-base-uncased"
MASKED_SHARE, HELD_OUT_SHARE, INTERVALS = 0.15, 0.1, 5


class Batch(NamedTuple):
    tokens: torch.Tensor
    places: torch.Tensor  # of the masked tokens in each row
    answers: torch.Tensor


def passages(tokenizer, length):
    """Return rows of tokens for training and for validation."""
    # Topics repeat each other's paragraphs, which would put held-out text among the rest.
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    prose = [each for each in paragraphs if sum(map(str.isalpha, each)) > len(each) / 2]  # not tables and rules
    encoded = tokenizer(prose, add_special_tokens=False, verbose=False).input_ids
    stream, inner = torch.tensor([token for each in encoded for token in each]), length - 2
    rows = stream[: len(stream) // inner * inner].view(-1, inner)
    rows = F.pad(F.pad(rows, (1, 0), value=tokenizer.cls_token_id), (0, 1), value=tokenizer.sep_token_id)
    held_out = int(len(rows) * HELD_OUT_SHARE)
    return rows[:-held_out], rows[-held_out:]


def masked_batches(rows, count, size, mask_token, generator, device):
    """Yield batches with masked tokens. No row comes twice before all have come once."""
    passes, length = -(-count * size // len(rows)), rows.shape[1]
    order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(passes)])
    for tokens in rows[order[: count * size]].split(size):
        places = 1 + torch.rand(size, length - 2, generator=generator).argsort()[:, : round(length * MASKED_SHARE)]
        parts = tokens.scatter(1, places, mask_token), places, tokens.gather(1, places)
        yield Batch(*(each.to(device) for each in parts))


def loss_on(model, batch, context):
    """Return the loss. The head runs only on the masked tokens, since the others would take a third of the work."""
    with context:
        hidden = model.distilbert(batch.tokens).last_hidden_state
        hidden = hidden[torch.arange(len(hidden), device=hidden.device)[:, None], batch.places]
        logits = model.vocab_projector(model.vocab_layer_norm(model.activation(model.vocab_transform(hidden))))
    return F.cross_entropy(logits.flatten(0, 1), batch.answers.flatten())


@torch.no_grad()
def validation_loss(model, batches):
    model.eval()
    return statistics.mean(float(loss_on(model, batch, contextlib.nullcontext())) for batch in batches)


def fine_tune(model, batches, rate, seed, context):
    """Train, and return each step's loss."""
    torch.manual_seed(seed)
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), rate, fused=True), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        loss = loss_on(model, batch, context)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def print_losses(name, exact, compressed):
    print_row(name, f"{exact:.4f}", f"{compressed:.4f}", f"{compressed - exact:+.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=64, help="in tokens")
    parser.add_argument("--held-out", type=int, default=12, help="how many batches")
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    tokenizer, generator = AutoTokenizer.from_pretrained(MODEL), torch.Generator().manual_seed(args.seed)
    pretrained = AutoModelForMaskedLM.from_pretrained(MODEL).to(args.device)
    training, held_out = (
        list(masked_batches(rows, count, args.batch, tokenizer.mask_token_id, generator, args.device))
        for rows, count in zip(passages(tokenizer, args.length), (args.steps, args.held_out), strict=True)
    )
    compressor, curves, after = bw.compress_activations(args.bits, seed=args.seed), [], []
    for context in (contextlib.nullcontext(), compressor):
        model = copy.deepcopy(pretrained)
        curves.append(fine_tune(model, training, args.rate, args.seed, context))
        after.append(validation_loss(model, held_out))
    before, interval = validation_loss(pretrained, held_out), -(-args.steps // INTERVALS)
    print(describe(args.device) + "\n")
    print_row("Loss", "Float", f"{args.bits} bits", "Difference", header=True)
    for start in range(0, args.steps, interval):
        end = min(start + interval, args.steps)
        print_losses(f"Steps {start + 1} to {end}", *(statistics.mean(curve[start:end]) for curve in curves))
    print_losses("Validation, before", before, before)
    print_losses("Validation, after", *after)
    print(f"\n{compressor.summary()}")


if __name__ == "__main__":
    main()
