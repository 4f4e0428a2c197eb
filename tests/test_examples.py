"""Each example runs briefly, on data made here."""

import io
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import bitwright as bw
from examples import cifar10, detector, imagenet
from examples.imagenet_parts import labelled_files, pretrained_model

COLOURS = np.array([[200, 40, 40], [40, 40, 200]])
TINY = "torchvision:resnet18"  # by name only, under `tiny_model`


def tiny(num_classes):
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(8, num_classes))


@pytest.fixture
def tiny_model(monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", lambda _, num_classes: tiny(num_classes))


def picture(label, seed):
    return Image.fromarray((COLOURS[label] + np.random.default_rng(seed).integers(-30, 30, (32, 32, 3))).astype("u1"))


def numbers(label, text):
    return [float(each) for each in re.findall(rf"{label} ([\d.]+)", text)]


def run(example, *arguments):
    example.main([*map(str, arguments), "--device", "cpu"])


@pytest.fixture(scope="module")
def cifar_file(tmp_path_factory):
    path, labels, files = tmp_path_factory.mktemp("cifar") / "data.npz", np.arange(48) % 2, []
    for seed, label in enumerate(labels):
        picture(label, seed).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    parts = {"bytes": np.frombuffer(b"".join(files), "u1"), "offsets": np.cumsum([0, *map(len, files)])}
    parts["labels"] = labels
    np.savez(path, **{f"{split}_{name}": part for split in ("train", "test") for name, part in parts.items()})
    return path


@pytest.mark.parametrize("kind", ["nnie", "float"])
def test_cifar10_learns_and_survives_the_freeze(kind, cifar_file, tmp_path, capsys):
    options = "--epochs", 6, "--batch", 8, "--width", 2, "--rate", 0.1
    run(cifar10, cifar_file, "--target", kind, "--out", tmp_path, *options)
    text = capsys.readouterr().out
    losses = numbers("loss", text)
    assert losses[-1] < 0.8 * losses[0]
    assert f"({kind}): 100.00%" in text
    state = load_file(tmp_path / kind / "model.safetensors")
    assert state["features.0.1.num_batches_tracked"] == 6 * 6  # none from the frozen epoch
    if kind == "nnie":
        simulator = bw.nnie.Simulator(tmp_path / "nnie/model.cfg")
        pixels = torch.from_numpy(np.stack([picture(0, 100), picture(1, 101)])).permute(0, 3, 1, 2)
        (logits,) = simulator.run(simulator.from_pixels(pixels)).values()
        assert logits.flatten(1).argmax(1).tolist() == [0, 1]


def test_a_bad_folder_or_rate_stops_the_run_early(cifar_file, tmp_path, capsys):
    with pytest.raises(SystemExit, match="Not a directory"):
        run(cifar10, cifar_file, "--out", cifar_file)
    assert "Epoch" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Lower --rate"):
        run(cifar10, cifar_file, "--out", tmp_path, "--batch", 8, "--width", 2, "--rate", 1e30)
    assert not any((tmp_path / "nnie").iterdir())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for split, count in (("train", 24), ("val", 7)):
        for index in range(count):
            (folder := root / split / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            picture(index % 2, index).save(folder / f"{index}.png")
    torch.manual_seed(0)
    save_file(tiny(5).state_dict(), root / "tiny.safetensors")
    return root


def tuning(photos, out, kind):
    model = "--model", TINY, "--weights", photos / "tiny.safetensors", "--size", 16, "--target", kind
    return photos, *model, "--out", out, "--batch", 8, "--workers", 0, "--rate", 0.03, "--ema", 0.5


@pytest.mark.usefixtures("tiny_model")
def test_imagenet_resumes_exactly_and_evaluates_as_saved(photos, tmp_path, capsys, monkeypatch):
    run(imagenet, *tuning(photos, tmp_path / "whole", "nnie"))
    losses = numbers("loss", capsys.readouterr().out)
    assert losses[-1] < losses[0]

    def save_and_stop(*arguments, save=imagenet.save_atomically):
        save(*arguments)
        raise KeyboardInterrupt

    options, checkpoint = tuning(photos, tmp_path, "nnie"), tmp_path / "nnie/checkpoint.pt"
    with monkeypatch.context() as patch:
        patch.setattr(imagenet, "save_atomically", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            run(imagenet, *options)
    with pytest.raises(SystemExit, match="was made with epochs=3"):
        run(imagenet, *options, "--resume", checkpoint, "--epochs", 4)
    run(imagenet, *options, "--resume", checkpoint)
    for name in ("model.safetensors", "model.caffemodel"):
        assert (tmp_path / "nnie" / name).read_bytes() == (tmp_path / "whole/nnie" / name).read_bytes()

    capsys.readouterr()
    run(imagenet, *options, "--resume", checkpoint, "--evaluate")
    assert capsys.readouterr().out == f"Top-1: {torch.load(checkpoint)['top1']:.2f}%\n"


@pytest.mark.usefixtures("tiny_model")
def test_imagenet_exports_int8_after_mixed_precision(photos, tmp_path):
    import onnxruntime

    run(imagenet, *tuning(photos, tmp_path, "int8"), "--amp", "bfloat16", "--mean", 0.5, "--std", 0.5, "--bgr")
    pixels = torch.from_numpy(np.stack([picture(0, 100), picture(1, 101)])).permute(0, 3, 1, 2)[:, :, :16, :16]
    x = bw.nnie.Preprocess(0.5, 0.5, order="BGR")(pixels).contiguous().numpy()
    (logits,) = onnxruntime.InferenceSession(tmp_path / "int8/model.onnx").run(None, {"input": x})
    assert logits.argmax(1).tolist() == [0, 1]


@pytest.mark.thorough
def test_imagenet_on_two_ranks(photos, tmp_path, capsys):
    save_file(torchvision.models.squeezenet1_1(num_classes=2).state_dict(), weights := tmp_path / "start.safetensors")
    model = "--model", "torchvision:squeezenet1_1", "--weights", weights, "--size", 31
    options = [*map(str, (*tuning(photos, tmp_path, "nnie"), *model, "--epochs", 1, "--rate", 1e-4))]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    done = subprocess.run(
        [sys.executable, *launch, "-m", "examples.imagenet", *options, "--device", "cpu"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "nnie/model.cfg").exists()
    assert torch.load(tmp_path / "nnie/checkpoint.pt")["schedule"]["last_epoch"] == 2  # 12 images a rank, in eights
    run(imagenet, *options, "--resume", tmp_path / "nnie/checkpoint.pt", "--evaluate")
    assert numbers("Top-1:", capsys.readouterr().out) == numbers("top-1", done.stdout)


def test_labels_from_a_table_or_from_folders(photos, tmp_path):
    assert [label for _, label in labelled_files(photos, "val")] == [0] * 4 + [1] * 3
    with pytest.raises(SystemExit, match="no labelled images"):
        labelled_files(tmp_path, "val")
    (tmp_path / "val.csv").write_text("file,label\nval/a.jpg,7\n")
    assert labelled_files(tmp_path, "val") == [(tmp_path / "val/a.jpg", 7)]
    (tmp_path / "val.csv").write_text("file,label\nval/a.jpg,cat\n")
    with pytest.raises(SystemExit, match="a class index"):
        labelled_files(tmp_path, "val")


@pytest.mark.usefixtures("tiny_model")
def test_weights_must_be_plain_and_fit(tmp_path):
    state, path = tiny(2).state_dict(), tmp_path / "weights.pt"
    torch.save({"state_dict": {f"module.{key}": x for key, x in state.items()}}, path)
    torch.testing.assert_close(pretrained_model(TINY, 2, path).state_dict(), state)
    for content, message in (({"other": torch.ones(1)}, "do not fit"), (nn.ReLU(), "plain tensors")):
        torch.save(content, path)
        with pytest.raises(SystemExit, match=message):
            pretrained_model(TINY, 2, path)


def test_exported_detector_finds_squares(tmp_path):
    for split, count in (("train", 24), ("val", 4)):
        (tmp_path / split).mkdir()
        for index, (x, y) in enumerate(torch.randint(4, (count, 2)).mul(16).add(8).tolist()):
            image = Image.new("RGB", (64, 64))
            image.paste(picture(index % 2, index).resize((16, 16)), (x - 8, y - 8))
            image.save(tmp_path / split / f"{index}.png")
            (tmp_path / split / f"{index}.txt").write_text(f"{index % 2} {x / 64} {y / 64} 0.25 0.25\n")
    run(detector, tmp_path, "--out", tmp_path, "--size", 64, "--width", 4, "--epochs", 20, "--batch", 8, "--rate", 0.01)
    pixels, truths = detector.load_split(tmp_path / "val", 64, "cpu")
    simulator = bw.nnie.Simulator(tmp_path / "nnie/model.cfg")
    outputs = simulator.run(simulator.from_pixels(pixels))
    assert detector.map50(detector.detections(outputs["boxes"], outputs["classes"]), truths) > 0.7


def test_huggingface_learns_with_less_saved(tmp_path, capsys):
    from transformers import BertTokenizerFast, DistilBertConfig, DistilBertForMaskedLM

    from examples import huggingface

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path)
    config = DistilBertConfig(vocab_size=len(words), dim=32, hidden_dim=64, n_layers=1, n_heads=2)
    DistilBertForMaskedLM(config).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("a b " * 15 + "\n\n" + "b a " * 12)
    run(huggingface, "--model", tmp_path, "--text", tmp_path / "text.txt", "--steps", 10, "--rate", 0.01)
    text = capsys.readouterr().out
    losses = numbers("loss", text)
    assert losses[-1] < losses[0] / 2
    assert "addmm" in text.lower()


@pytest.mark.parametrize("options", [[], ["--checkpointing"]], ids=str)
def test_lora_learns_in_the_trainer_with_less_saved(tmp_path, capsys, options):
    from transformers import BertTokenizerFast, LlamaConfig, LlamaForCausalLM

    from examples import lora

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz", *map(str, range(200))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), initializer_range=0.1, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("a b c " * 100)
    given = ["--model", tmp_path, "--text", tmp_path / "text.txt", "--out", tmp_path / "out"]
    run(lora, *given, "--steps", 8, "--rate", 0.02, *options)
    text = capsys.readouterr().out
    losses, savings = (list(map(float, re.findall(each, text))) for each in (r"'loss': '?([\d.]+)", r"([\d.]+) times"))
    assert losses[-1] < losses[0] * 0.75
    assert savings[0] == savings[-1] > (2 if options else 5)  # in training, and in the check
    assert ("\ncheckpoint " in text) == bool(options)
    assert (tmp_path / "out/adapter_model.safetensors").exists()
