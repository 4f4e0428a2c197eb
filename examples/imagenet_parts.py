"""The files of an ImageNet-style run: labelled images, pretrained weights and checkpoints."""

import csv
import os
import pickle

import torch
import torchvision
from safetensors import SafetensorError
from safetensors.torch import load_file
from torchvision.datasets.folder import IMG_EXTENSIONS, pil_loader
from torchvision.transforms import v2


def labelled_files(root, split):
    """Return (path, class index) pairs, from the `file` and `label` columns of `split`.csv, or from class folders."""
    table = root / f"{split}.csv"
    if table.exists():
        with table.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        if not all(row.get("file") and (row.get("label") or "").strip().isdecimal() for row in rows):
            raise SystemExit(f"error: {table} needs the header file,label and a path and a class index in each row.")
        samples = [(root / row["file"], int(row["label"])) for row in rows]
    else:
        # Numbered by train/, so that a class which val/ lacks does not shift the others.
        classes = {name: index for index, name in enumerate(_subfolders(root / "train"))}
        names = _subfolders(root / split)
        if unknown := [name for name in names if name not in classes]:
            raise SystemExit(f"error: {root / split} has classes that train/ lacks, such as {unknown[0]}.")
        paths = ((path, name) for name in names for path in sorted((root / split / name).rglob("[!.]*")))
        samples = [(path, classes[name]) for path, name in paths if path.suffix.lower() in IMG_EXTENSIONS]
    if not samples:
        raise SystemExit(f"error: no labelled images in {root}. It needs {split}/CLASS/IMAGE, or {split}.csv.")
    return samples


def _subfolders(folder):
    return sorted(each.name for each in folder.glob("[!.]*") if each.is_dir())


class Images(torch.utils.data.Dataset):
    """RGB pixels as uint8, with their labels. They are cropped at random if `augment`, and else at the centre."""

    def __init__(self, samples, size, *, crop_share=1.0, augment=False):
        if augment:
            framing = [v2.RandomResizedCrop(size, scale=(0.35, 1)), v2.RandomHorizontalFlip()]
        else:
            framing = [v2.Resize(round(size / crop_share)), v2.CenterCrop(size)]
        self.samples, self.transform = samples, v2.Compose([*framing, v2.PILToTensor()])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(pil_loader(path)), label


def read_tensors(path):
    """Read a safetensors file, or a torch file that holds no code."""
    try:
        return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise SystemExit(f"error: {path} is neither safetensors nor a torch file of plain tensors.") from None


def new_model(name, classes=None):
    """Return a model with random weights for `classes` classes, or without `classes` the pretrained one."""
    library, _, architecture = name.partition(":")
    if library == "torchvision" and architecture in torchvision.models.list_models(torchvision.models):
        options = {"num_classes": classes} if classes else {"weights": "DEFAULT"}
        return torchvision.models.get_model(architecture, **options)
    if library == "timm":
        import timm

        if timm.is_model(architecture):
            return timm.create_model(architecture, pretrained=not classes, num_classes=classes)
    raise SystemExit(f"error: unknown model {name}. Give torchvision:NAME or timm:NAME, such as torchvision:resnet18.")


def pretrained_model(name, classes, weights=None):
    """Return the model with `weights`, or else its library's. A head for another number of classes starts afresh."""
    model = new_model(name, classes)
    state = read_tensors(weights) if weights else new_model(name).state_dict()
    state = {key.removeprefix("module."): value for key, value in state.get("state_dict", state).items()}
    own = model.state_dict()
    resized = [key for key in own if key in state and state[key].shape != own[key].shape]
    missing = model.load_state_dict({key: state[key] for key in state if key not in resized}, strict=False).missing_keys
    if wrong := [key for key in missing if key not in resized or own[key].shape[:1] != (classes,)]:
        raise SystemExit(f"error: the weights do not fit {name}. {wrong[0]} is missing, or has another shape.")
    if resized:
        print(f"New for {classes} classes: {', '.join(resized)}")
    return model


def save_atomically(state, path):
    """Save so that an interruption leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    with unfinished.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
