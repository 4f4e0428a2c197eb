"""Label-free fine-tuning: changes a prepared model's weights so that, rounded, it gives its old float outputs."""

from .finetune import Finetuning

__all__ = ["Finetuning"]
