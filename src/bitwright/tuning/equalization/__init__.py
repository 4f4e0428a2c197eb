"""Even out the channels of activations before they are rounded. The float function stays as it is.

A channel is scaled up in the layer that makes it, and down in those that read it. Its mean can move into their biases.
"""

from .estimate import Estimate, survey
from .rescaling import Rescaling, has_constants, rescale, rescale_if_better
from .search import choose_rescaling

__all__ = ["Estimate", "Rescaling", "choose_rescaling", "has_constants", "rescale", "rescale_if_better", "survey"]
