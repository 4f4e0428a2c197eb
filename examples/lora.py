"""Fine-tune a causal language model with LoRA and compressed activations, in Hugging Face's Trainer."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import bitwright as bw

from .huggingface import paragraphs
from .options import new_parser, plain_errors, positive


class CompressingTrainer(Trainer):
    """All that compression needs. Evaluation saves nothing for backward, so the block does nothing there."""

    def __init__(self, *args, compressor, **kwargs):
        super().__init__(*args, **kwargs)
        self.compressor = compressor

    def compute_loss(self, *args, **kwargs):
        with self.compressor:
            return super().compute_loss(*args, **kwargs)


def parse(argv):
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    add("--text", type=Path, help="UTF-8, with blank lines between paragraphs, if not Python's reference manual")
    add("--out", type=Path, default=Path("out/lora"), help="the folder for the adapter")
    add("--bits", type=int, default=4, choices=range(1, 9), help="for each saved value")
    add("--checkpointing", action="store_true", help="also checkpoint each layer, and compress its input")
    add("--steps", type=positive, default=20, help="of AdamW")
    add("--batch", type=positive, default=2, help="passages a step")
    add("--length", type=positive, default=128, help="tokens in a passage")
    add("--rate", type=float, default=5e-4, help="the learning rate")
    return parser.parse_args(argv)


def passages(tokenizer, text, length):
    tokens = torch.tensor(tokenizer("\n\n".join(paragraphs(text)), verbose=False).input_ids)
    if len(tokens) < length:
        raise SystemExit(f"error: The text has {len(tokens)} tokens, and --length is {length}. Lower that.")
    return tokens[: len(tokens) // length * length].view(-1, length)


@plain_errors()
def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    try:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except ValueError as error:
        raise SystemExit(f"error: {args.model} is no causal language model. {str(error).splitlines()[0]}") from None
    rows = passages(AutoTokenizer.from_pretrained(args.model), args.text, args.length)
    model = get_peft_model(model, LoraConfig("CAUSAL_LM", target_modules="all-linear")).to(args.device).train()

    compressor = bw.compress_activations(args.bits, checkpoint_inputs=args.checkpointing)
    settings = TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=args.rate,
        gradient_checkpointing=args.checkpointing,
        use_cpu=args.device.type == "cpu",
        bf16=args.device.type == "cuda",
        seed=args.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    CompressingTrainer(model, settings, train_dataset=data, compressor=compressor).train()
    print(compressor.summary())
    model.save_pretrained(args.out)

    # The Trainer has set up checkpointing and autocast by now, so this checks what was trained.
    batch = rows[: args.batch].to(args.device)
    print(compressor.check(model, lambda: model(input_ids=batch, labels=batch).loss))


if __name__ == "__main__":
    main()
