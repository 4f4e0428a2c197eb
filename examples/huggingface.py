"""Fine-tune a Hugging Face masked language model with compressed activations."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

import bitwright as bw

from .options import new_parser, plain_errors, positive


def parse(argv):
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilbert-base-uncased", help="a name on the hub, or a folder")
    add("--text", type=Path, help="UTF-8, with blank lines between paragraphs, if not Python's reference manual")
    add("--bits", type=int, default=4, choices=range(1, 9), help="for each saved value")
    add("--steps", type=positive, default=20, help="of AdamW")
    add("--batch", type=positive, default=8, help="paragraphs a step")
    add("--length", type=positive, default=64, help="the most tokens of a paragraph")
    add("--rate", type=float, default=5e-5, help="the learning rate")
    return parser.parse_args(argv)


def paragraphs(path):
    text = path.read_text("utf-8", "replace") if path else "\n\n".join(topics.values())
    # Short ones could leave a batch with no masked word, and so with no loss.
    found = [each for each in text.split("\n\n") if sum(map(str.isalpha, each.split())) >= 20]
    if not found:
        raise SystemExit(f"error: {path} has no paragraph of 20 words or more.")
    return found


@plain_errors()
def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    texts = paragraphs(args.text)
    try:
        model = AutoModelForMaskedLM.from_pretrained(args.model).to(args.device).train()
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except ValueError as error:
        raise SystemExit(f"error: {args.model} is no masked language model. {str(error).splitlines()[0]}") from None
    rows = tokenizer(texts, truncation=True, max_length=args.length).input_ids
    masked = DataCollatorForLanguageModeling(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), args.rate)

    compressor = bw.compress_activations(args.bits)  # one for all steps
    for step in range(1, args.steps + 1):
        batch = masked([rows[index] for index in torch.randint(len(rows), (args.batch,))])
        batch = {name: x.to(args.device) for name, x in batch.items()}
        with compressor:
            loss = model(**batch, attention_mask=batch["input_ids"] != tokenizer.pad_token_id).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step}: loss {loss.item():.3f}", flush=True)
    print(compressor.summary())


if __name__ == "__main__":
    main()
