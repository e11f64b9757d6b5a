"""The core ATen decompositions that we take: those whose parts all have rules, and agree with the whole."""

from collections.abc import Callable
from functools import cache
from typing import Any, Final

import torch
from torch._decomp import get_decompositions

from bitlathe.torch.operators import RULES
from bitlathe.torch.operators.attention import GRADIENTS
from bitlathe.torch.transformer import FUSED_LAYERS

_DECOMPOSED: Final = """
    _fused_rms_norm _fused_rms_norm_backward _prelu_kernel _reshape_alias _weight_norm_interface addcdiv addcmul addmv
    addr alias_copy aminmax binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu
    channel_shuffle count_nonzero deg2rad diag_embed diagonal_backward diagonal_copy dot elu_backward expand_copy eye
    glu glu_backward hardshrink hardsigmoid_backward hardswish_backward hardtanh_backward heaviside huber_loss
    huber_loss_backward leaky_relu_backward lerp linalg_cross log_sigmoid_backward log_sigmoid_forward logaddexp logit
    logsumexp mish_backward mse_loss mse_loss_backward mv nan_to_num nansum narrow_copy native_batch_norm_backward
    native_layer_norm_backward nll_loss2d_backward
    nll_loss2d_forward norm permute_copy pixel_shuffle pixel_unshuffle rad2deg reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d roll rot90 smooth_l1_loss smooth_l1_loss_backward softplus_backward softshrink
    squeeze_copy t_copy threshold trace transpose_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy vdot
    view_copy xlogy
"""


@cache
def decompositions() -> dict[torch._ops.OpOverload, Callable[..., Any]]:
    table = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
    return (
        {operator: function for operator, function in table.items() if operator not in RULES} | FUSED_LAYERS | GRADIENTS
    )
