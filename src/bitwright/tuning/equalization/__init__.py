"""Even out the channels of activations before they are rounded. The float function stays as it is.

A channel is scaled up in the layer that makes it, and down in those that read it. Its mean can move into their biases too.
"""

from .rescaling import Rescaling, apply_rescaling
from .search import choose_rescaling

__all__ = ["Rescaling", "apply_rescaling", "choose_rescaling"]
