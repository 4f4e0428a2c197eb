"""Gradients and LoRA runs of pretrained language models, exact and compressed. Run: python -m benchmarks.language

The text is the prose of Python's reference manual, which ships with Python. Both runs of a seed get the same batches
and dropout.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitwright as bw

from .timing import default_device, describe, print_row

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
HELD_OUT_SHARE, DRAWS = 0.1, 5


def passages(name, args):
    """Return rows of tokens for training, and others that are held out."""
    # Topics repeat each other's paragraphs, which would put held-out text among the rest.
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    prose = "\n".join(each for each in paragraphs if sum(map(str.isalpha, each)) > len(each) / 2)  # not tables
    stream = torch.tensor(AutoTokenizer.from_pretrained(name)(prose, verbose=False).input_ids, device=args.device)
    rows = stream[: len(stream) // args.length * args.length].view(-1, args.length)
    held_out = int(len(rows) * HELD_OUT_SHARE)
    return rows[:-held_out], rows[-held_out:]


def load(name, args, with_lora):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if with_lora:  # on the attention's projections, as is peft's default
        config = LoraConfig(
            "CAUSAL_LM", lora_alpha=16, lora_dropout=0.05, fan_in_fan_out=model.config.model_type == "gpt2"
        )
        model = get_peft_model(model, config)
    return model.to(args.device).train()


def loss_on(model, rows):
    return model(input_ids=rows, labels=rows).loss


def checks(args, name, with_lora, adaptive):
    """Return the saving, and the cosines on several batches."""
    torch.manual_seed(0)
    model, rows = load(name, args, with_lora), passages(name, args)[0]
    compressor, batches = bw.compress_activations(adaptive=adaptive), rows[torch.randperm(len(rows))].split(args.batch)
    found = [compressor.check(model, partial(loss_on, model, batch)) for batch in batches[:DRAWS]]
    return found[0].saving, [each.cosine for each in found]


@torch.no_grad()
def held_out_loss(model, rows):
    model.eval()
    return statistics.mean(float(loss_on(model, row[None])) for row in rows)


def fine_tune(args, name, seed, compresses):
    """Return the held-out loss before and after."""
    torch.manual_seed(seed)
    model, (rows, held_out) = load(name, args, with_lora=True), passages(name, args)
    before, order = held_out_loss(model, held_out), torch.randint(len(rows), (args.steps, args.batch))
    optimizer = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], args.rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
    block = bw.compress_activations(seed=seed) if compresses else contextlib.nullcontext()
    for batch in order:
        with block:
            loss = loss_on(model, rows[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return before, held_out_loss(model, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names on the hub, or folders")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="in tokens")
    parser.add_argument("--rate", type=float, default=5e-4)
    parser.add_argument("--workers", type=int, default=1, help="runs side by side")
    parser.add_argument("--device", type=torch.device, default=default_device())
    args, both = parser.parse_args(), (False, True)
    print(describe(args.device) + "\n")
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        runs = {
            key: pool.submit(fine_tune, args, *key) for key in itertools.product(args.models, range(args.seeds), both)
        }
        cosines = {key: pool.submit(checks, args, *key) for key in itertools.product(args.models, both, both)}
        print_row("Model", "Seed", "Held-out loss: before", "Float", "4 bits", "Difference", header=True)
        for name, seed in itertools.product(args.models, range(args.seeds)):
            (before, exact), (_, compressed) = (runs[name, seed, each].result() for each in both)
            print_row(
                Path(name).name,
                seed,
                *(f"{each:.4f}" for each in (before, exact, compressed)),
                f"{compressed - exact:+.4f}",
            )
        print()
        print_row("Model", "Trains", "Bits", "Saved, times less", "Cosine: median", "Lowest", header=True)
        for (name, with_lora, adaptive), job in cosines.items():
            saving, found = job.result()
            figures = f"{saving:.1f}", f"{statistics.median(found):.3f}", f"{min(found):.3f}"
            print_row(Path(name).name, "LoRA" if with_lora else "all", "4" + ", adaptive" * adaptive, *figures)


if __name__ == "__main__":
    main()
