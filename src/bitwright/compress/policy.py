"""The thresholds that eager and compiled compression share."""

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
LEAST_ELEMENTS = 4096  # statistics, losses and the like stay as they are
LEAST_ATTENTION_BITS, SOFTMAX_BITS = 4, 8
MOST_IMAGE_CHANNELS = 4
LEAST_ROWS = 1024  # with fewer, the channels' scales would take a noticeable share of the memory
