"""Prepared models under training frameworks, against a plain loop."""

import copy

import pytest
import torch

import bitwright as bw
from tests.models import TinyResNet, calibrated, images, ranges


def by_hand(model, batches, device):
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01)
    for x in batches:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            y = model(x.to(device))
        y.float().square().mean().backward()
        optimizer.step()
    return model.cpu()


@pytest.fixture
def job(target, device):
    batches = [images() * (1 + step) for step in range(3)]
    model = calibrated(TinyResNet(), batches[0]).train()
    expected = by_hand(copy.deepcopy(model), batches, device)
    assert not torch.equal(ranges(expected), ranges(model))
    return model, batches, expected.state_dict()


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning(job, device, tmp_path):
    lightning = pytest.importorskip("lightning")
    model, batches, expected = job

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = copy.deepcopy(model)

        def training_step(self, x):
            return self.net(x).float().square().mean()

        def validation_step(self, x):
            self.net(100 * x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": tmp_path}
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, precision="bf16-mixed", **quiet)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(Task(), loader, loader)
    loaded = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, "cpu")
    torch.testing.assert_close(loaded.net.state_dict(), expected, rtol=1e-3, atol=1e-4)


def test_accelerate(job, device, target, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, batches, expected = job
    accelerate.state.AcceleratorState._reset_state(True)  # it is a singleton
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    for x in batches:
        optimizer.zero_grad()
        accelerator.backward(model(x.to(device)).square().mean())
        optimizer.step()
    accelerator.save_state(tmp_path)
    bw.freeze(model)  # its forward is wrapped now
    accelerator.load_state(tmp_path)
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False).cpu()
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-3, atol=1e-4)
    assert (model(batches[0]).shape, bw.report(model).target) == ((4, 5), repr(target))


def test_hugging_faces_trainer_with_its_defaults(target, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    rows = [{"pixel_values": x, "labels": index % 2, "file": "unused"} for index, x in enumerate(images(16, 32))]
    bw.prepare(model, example := {"pixel_values": images(2, 32)})
    before = model.classifier[1].weight.clone()
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    assert ranges(model).any()
    assert not torch.equal(model.classifier[1].weight, before)
    resumed = bw.prepare(transformers.ResNetForImageClassification(config), example)
    transformers.Trainer(resumed, arguments, train_dataset=rows).train(resume_from_checkpoint=True)
    assert torch.equal(resumed.eval()(**example).logits, model.eval()(**example).logits)


def test_generating_from_left_padded_prompts_in_float_mode_gives_the_originals_tokens():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.OPTConfig(vocab_size=50, ffn_dim=32, word_embed_proj_dim=16, init_std=0.5, **sizes)
    original = transformers.OPTForCausalLM(config).eval()
    mask = torch.tensor([[0, 0, 0, 1, 1], [1] * 5])
    prompts = transformers.BatchEncoding({"input_ids": torch.randint(3, 50, (2, 5)), "attention_mask": mask})
    model = calibrated(original, prompts, target=bw.Int8())
    with bw.float_mode(model):
        tokens = model.generate(**prompts, max_new_tokens=8)
    assert torch.equal(tokens, original.generate(**prompts, max_new_tokens=8))
    assert model.generate(**prompts, min_new_tokens=8, max_new_tokens=8).shape == (2, 13)
