"""Which convolutional families of timm and torchvision export to NNIE. Run: python -m benchmarks.families [NAME...]

Each is the smallest member of its family, with random weights, prepared and exported with ImageNet's preprocessing.
An export counts only if its files, run in float, match the model. Add --jobs N to use several cores.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import timm
import torch
import torchvision
from torch import nn
from torch.overrides import TorchFunctionMode

import bitwright as bw

TIMM = """
botnet26t_256 convmixer_768_32 convnext_atto cs3darknet_focus_s cspdarknet53 cspresnet50 darknet17 densenet121
densenetblur121d dla46_c dpn48b ecaresnet26t edgenext_xx_small efficientnet_b0 efficientnet_el_pruned efficientnet_lite0
efficientnetv2_rw_t ese_vovnet19b_slim_dw fasternet_t0 fbnetc_100 fbnetv3_b focalnet_tiny_srf gcresnext26ts gernet_s
ghostnet_050 ghostnetv2_100 hardcorenas_a hgnet_tiny hgnetv2_b0 hrnet_w18_small inception_next_atto inception_resnet_v2
inception_v4 lcnet_035 legacy_seresnet18 legacy_xception mixnet_s mnasnet_small mobilenetv1_100 mobilenetv2_035
mobilenetv3_small_050 mobilenetv4_conv_small_035 mobileone_s0 mobilevit_xxs nasnetalarge nf_regnet_b0 pnasnet5large
poolformer_s12 rdnet_tiny regnetv_040 regnetx_002 regnety_002 regnetz_005 repghostnet_050 repvgg_a0 repvit_m0_9
res2net50_48w_2s resnest14d resnet10t resnetblur18 resnetrs50 resnetv2_18 rexnet_100 selecsls42 semnasnet_050
skresnet18 spnasnet_100 starnet_s050 tf_efficientnet_b0 tf_mobilenetv3_small_minimal_100 tinynet_e tresnet_m vovnet39a
xception41
"""
TORCHVISION = """
alexnet deeplabv3_mobilenet_v3_large fcn_resnet50 googlenet inception_v3 lraspp_mobilenet_v3_large mnasnet0_5 resnet18
resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 vgg11 wide_resnet50_2
"""
NAMES = [f"timm:{name}" for name in TIMM.split()] + [f"torchvision:{name}" for name in TORCHVISION.split()]
SIZE = 160  # unless the model needs its own
PREPROCESS = bw.nnie.Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
EXCLUDED = {"layer_norm": "LayerNorm", "group_norm": "GroupNorm"}
EXCLUDED |= dict.fromkeys(["scaled_dot_product_attention", "matmul", "__matmul__", "bmm"], "attention")


class Calls(TorchFunctionMode):
    """Notes attention, LayerNorm and GroupNorm, whatever the export makes of them."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.found.add(EXCLUDED.get(getattr(func, "__name__", "")))
        return func(*args, **kwargs or {})


def build(name):
    """Return the model and an example. BatchNorms get the example's statistics, and no gamma of zero."""
    library, _, own = name.partition(":")
    if library == "timm":
        model = timm.create_model(own)
        size = model.default_cfg["input_size"][1] if model.default_cfg.get("fixed_input_size") else SIZE
    else:
        options = {"weights_backbone": None} if own.startswith(("deeplab", "fcn", "lraspp")) else {}
        if own in ("googlenet", "inception_v3"):  # as pretrained, they normalize their own input
            options = {"transform_input": True, "aux_logits": False, "init_weights": False}
        model, size = torchvision.models.get_model(own, **options), SIZE
    x = PREPROCESS(torch.randint(256, (2, 3, size, size)))
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d | nn.BatchNorm1d)):
        norm.momentum = 0.9
        if norm.weight is not None:
            nn.init.uniform_(norm.weight, 0.5, 1.0)
    with torch.no_grad():
        model.train()(x)
    return model.eval(), x[:1]


def attempt(name):
    """Return what the model has that NNIE cannot, and its count of hardware layers or the first cause of a refusal."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, x = build(name)
    with torch.no_grad(), Calls() as calls:
        model(x)
    excluded = sorted(calls.found - {None})
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=bw.BitwrightWarning),
    ):
        try:
            bw.prepare(model, x, preprocess=PREPROCESS)
            return excluded, bw.export_nnie(model, x, folder).cost.hardware_layers
        except bw.BitwrightError as error:
            return excluded, str(error).splitlines()[:2][-1].strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--jobs", type=int, default=1)
    arguments, counts = parser.parse_args(), Counter()
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for name, (excluded, result) in zip(arguments.names, pool.map(attempt, arguments.names), strict=True):
            exports = isinstance(result, int)
            counts[bool(excluded), exports] += 1
            has = f" (has {', '.join(excluded)})" * bool(excluded)
            print(f"{name}{has}: {f'{result:,} hardware layers' if exports else result}", flush=True)
    print(
        f"{len(arguments.names)} families. Of the {counts[False, True] + counts[False, False]} without attention, "
        f"LayerNorm or GroupNorm, {counts[False, True]} export; of the others, {counts[True, True]}."
    )


if __name__ == "__main__":
    main()
