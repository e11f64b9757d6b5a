"""GPTQ layers, packed by auto-round."""

import numpy as np
import torch


def uniform(shape, low, high):
    return torch.from_numpy(np.random.default_rng(1).uniform(low, high, shape).astype(np.float32))


def linear(matrix):
    layer = torch.nn.Linear(*matrix.shape[::-1], bias=False)
    layer.weight.data = matrix
    return layer


def gptq(matrix, bits=4, group=32, version=1, symmetric=False, groups=None):
    """The settings, the tensors, and the values that auto-round's layer multiplies by."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp  # The tests on a card do without it.

    rows, columns = matrix.shape
    shape = rows, 1 if group == -1 else -(-columns // group)
    scales = (uniform(shape, 0.5, 1) / 2**bits).half()
    zeros = 2 ** (bits - 1) if symmetric else uniform(shape, version == 1, 2**bits).int()
    layer = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear(bits, group, columns, rows, bias=False)
    layer.device = "cpu"
    layer.pack(linear(matrix), scales, zeros)
    parts = dict(layer.state_dict())
    if groups is not None:
        parts["g_idx"] = layer.g_idx = torch.tensor(groups, dtype=torch.int32)
    layer.scales = layer.scales.float()
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": groups is not None}
    return settings | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}), parts, layer(torch.eye(columns)).T
