"""cuDNN's flags are changed for a block, and come back as the user set them."""

import pytest
import torch
from torch import nn

from bitwright.distributed import tf32
from bitwright.tuning.cudnn import with_cudnn, without_cudnn

cudnn = torch.backends.cudnn


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_cudnn_is_set_aside_and_brought_back_only_if_it_was_on(is_enabled, groups, monkeypatch):
    monkeypatch.setattr(cudnn, "enabled", is_enabled)
    model = nn.Conv2d(4, 4, 1, groups=groups)
    with without_cudnn(model), without_cudnn(model):
        assert cudnn.enabled == (is_enabled and groups == 2)
        with with_cudnn():
            assert (cudnn.enabled, cudnn.allow_tf32) == (is_enabled, True)
    assert (cudnn.enabled, cudnn.allow_tf32) == (is_enabled, False)


def test_the_newer_precision_settings_come_back():
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = "ieee", "tf32"
    with tf32(False):
        assert not cudnn.allow_tf32
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
