"""Post-training quantization without labels: change a model's weights so that, rounded, it gives its float outputs."""

from .finetune import Finetuning

__all__ = ["Finetuning"]
