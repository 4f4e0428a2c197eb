"""Time and memory of Hugging Face models' training steps, on a GPU. Run: python -m benchmarks.transformer_steps"""

import argparse
from contextlib import nullcontext

import torch
import transformers

import bitwright as bw

from .steps import gpu_memory, release
from .timing import describe, interleaved_seconds, print_row


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def llama():
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig())


CASES = {"gpt2": (gpt2, 16, 1024), "llama": (llama, 4, 2048), "bert": (bert, 64, 512)}
# Whether each method checkpoints, and its compressor's settings.
METHODS = {
    "float": (False, None),
    "checkpointing": (True, None),
    "4 bits": (False, {}),
    "4 bits, adaptive": (False, {"adaptive": True}),
    "checkpointing, 4 bits": (True, {}),
    "checkpointing, 4 bits, its inputs too": (True, {"checkpoint_inputs": True}),
}


class Step:
    def __init__(self, model, optimizer, batch, checkpoints, settings):
        self.model, self.optimizer, self.batch, self.checkpoints = model, optimizer, batch, checkpoints
        self.block = nullcontext() if settings is None else bw.compress_activations(4, **settings)

    def loss(self):
        if self.checkpoints and not self.model.is_gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        elif self.model.is_gradient_checkpointing and not self.checkpoints:
            self.model.gradient_checkpointing_disable()
        with torch.autocast("cuda", torch.bfloat16), self.block:
            return self.model(**self.batch).loss

    def __call__(self):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def steps_for(name, methods):
    build, rows, length = CASES[name]
    with torch.device("cuda"):
        model = build().train()
        tokens = torch.randint(model.config.vocab_size, (rows, length))
        batch = {"input_ids": tokens, "labels": tokens[:, 0] % 2 if name == "bert" else tokens}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    return {method: Step(model, optimizer, batch, *METHODS[method]) for method in methods}


def print_case(name, rounds, calls):
    steps, memory = steps_for(name, METHODS), {}
    for method, step in steps.items():
        for _ in range(3):
            step()
        memory[method] = gpu_memory(step.loss, step.optimizer)
    times = interleaved_seconds(steps, torch.device("cuda"), rounds, calls)
    for method, seconds in times.items():
        sizes = (f"{plain / own:.1f} ({own >> 20})" for plain, own in zip(memory["float"], memory[method], strict=True))
        case = f"{name}, {CASES[name][1]} x {CASES[name][2]}" if method == "float" else ""
        print_row(case, method, f"{seconds / times['float']:.2f} ({seconds * 1e3:.1f})", *sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=3, help="steps from one wait for the GPU to the next")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This needs a GPU.")
    print(describe(torch.device("cuda")) + "\n")
    print_row("Case", "Method", "Time (ms)", "Saved, times less (MiB)", "Peak, times less (MiB)", header=True)
    for name in args.cases or CASES:
        print_case(name, args.rounds, args.calls)
        release()


if __name__ == "__main__":
    main()
