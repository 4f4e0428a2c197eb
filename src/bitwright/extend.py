"""What it takes to add a number format, a target, a model source or a tuning stage from outside the library."""

from .formats import Format
from .io.sources import Request, Source, model_source
from .plan.target import QuantSpec, Rewrite, Target
from .tuning.finetune import STAGES
from .tuning.run import TuningRun

__all__ = ["STAGES", "Format", "QuantSpec", "Request", "Rewrite", "Source", "Target", "TuningRun", "model_source"]
