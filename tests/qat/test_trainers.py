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
