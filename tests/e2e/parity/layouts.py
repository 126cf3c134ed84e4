"""Each writer's way of storing a matrix.

A layout takes a weight [N, K], and returns its module's tensors and the weight that they stand for.
"""

import torch
import torch.nn.functional as F

from parity import fp8

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The column in each nibble of a word.


def varied(scales):
    """Random rows all have the same range, which would hide a scale taken from the wrong place."""
    return scales * (1 + 0.5 * torch.rand_like(scales))


def to_eight_bits(values, integers):
    if integers:
        return values.round().clamp(-128, 127).to(torch.int8)
    return values.clamp(-fp8.E4M3_MAX, fp8.E4M3_MAX).to(fp8.E4M3)


def round_rows(values, integers):
    """Each row on a grid of its own: dynamic activations, and weights quantised at load."""
    top = 127 if integers else fp8.E4M3_MAX
    scales = values.float().abs().amax(-1, keepdim=True).clamp_min(1e-10) / top
    return to_eight_bits(values.float() / scales, integers).float() * scales


def pack(codes, bits=4, order=None):
    """Unsigned codes into words along the last axis, the first in the lowest bits."""
    count = 32 // bits
    codes = F.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (codes[..., order or slice(None)] << bits * torch.arange(count)).sum(-1).to(torch.int32)


def in_groups(weight, size):
    return F.pad(weight, (0, -weight.shape[-1] % size)).unflatten(-1, (-1, size))


def plain(weight):
    return {"weight": weight.bfloat16()}, weight


def fp8_blocks(scale_name):
    def layout(weight):
        expanded = weight.clone()
        elements, scales = fp8.quantise(expanded, torch.bfloat16)
        return {"weight": elements, scale_name: scales}, expanded

    return layout


def eight_bits(integers, scale_shape, scale_name="weight_scale", dtype=torch.float32, zeros=False):
    """`scale_shape` has a -1 if each row has a scale."""

    def layout(weight):
        ranges = weight.abs().amax(-1 if -1 in scale_shape else (0, 1), keepdim=True)
        scales = varied(ranges / (127 if integers else fp8.E4M3_MAX)).to(dtype)
        elements = to_eight_bits(weight / scales, integers)
        tensors = {"weight": elements, scale_name: scales.reshape(scale_shape)}
        if zeros:
            tensors["weight_zero_point"] = torch.zeros_like(tensors[scale_name], dtype=torch.int8)
        return tensors, elements.float() * scales.float()

    return layout


def in_e5m2(layout):
    """An FP8 layout, with its elements rounded again to E5M2."""

    def narrowed(weight):
        tensors, expanded = layout(weight)
        fine = tensors["weight"].float()
        coarse = fine.to(torch.float8_e5m2)
        return tensors | {"weight": coarse}, (expanded / fine * coarse.float()).nan_to_num()

    return narrowed


def packed_int8(weight):
    tensors, expanded = eight_bits(True, (-1, 1))(weight)
    tensors["weight_packed"] = pack(tensors.pop("weight").long() + 128, bits=8)
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, expanded


def to_int4(weight, group, symmetric, dtype):
    """Codes [N, K], zeros and scales [N, groups], and the weight that they stand for."""
    cols = weight.shape[-1]
    groups = in_groups(weight, cols if group < 0 else group)
    scales = varied(groups.abs().amax(-1, keepdim=True) / 7).to(dtype)
    zeros = torch.randint(*((8, 9) if symmetric else (5, 12)), scales.shape)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    expanded = ((codes - zeros) * scales.float()).flatten(-2)[:, :cols]
    return codes.flatten(-2)[:, :cols], zeros[..., 0], scales[..., 0], expanded


def gptq(group, symmetric, zero_offset):
    def layout(weight):
        codes, zeros, scales, expanded = to_int4(weight, group, symmetric, torch.float16)
        cols = weight.shape[-1]
        order = (torch.arange(cols) // (cols if group < 0 else group)).int()
        tensors = {"qweight": pack(codes).T, "qzeros": pack(zeros.T - zero_offset)}
        return tensors | {"scales": scales.T, "g_idx": order}, expanded

    return layout


def awq(group, dtype=torch.float16):
    def layout(weight):
        codes, zeros, scales, expanded = to_int4(weight, group, False, dtype)
        words = {"qweight": pack(codes.T, 4, AWQ_ORDER), "qzeros": pack(zeros.T, 4, AWQ_ORDER)}
        return words | {"scales": scales.T}, expanded

    return layout


def packed_int4(group, symmetric):
    def layout(weight):
        codes, zeros, scales, expanded = to_int4(weight, group, symmetric, torch.bfloat16)
        tensors = {"weight_packed": pack(codes), "weight_scale": scales}
        if not symmetric:
            tensors["weight_zero_point"] = pack(zeros.T).T
        return tensors | {"weight_shape": torch.tensor(weight.shape)}, expanded

    return layout


def to_e2m1(groups, scales):
    index = ((groups / scales).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (index + 8 * (groups < 0)).flatten(-2).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (groups.sign() * E2M1[index] * scales).flatten(-2)


def nvfp4(modelopt):
    def layout(weight):
        groups = in_groups(weight, 16)
        whole = varied(weight.abs().max() / (4 * fp8.E4M3_MAX))
        scales = to_eight_bits(varied(groups.abs().amax(-1, keepdim=True) / 6) / whole, False)
        codes, expanded = to_e2m1(groups, scales.float() * whole)
        if modelopt:
            tensors = {"weight": codes, "weight_scale_2": whole, "input_scale": torch.rand(())}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": 1 / whole[None]}
            tensors["input_global_scale"] = torch.rand(1)
        return tensors | {"weight_scale": scales[..., 0]}, expanded

    return layout


def mxfp4(name):
    def layout(weight):
        groups = in_groups(weight, 32)
        exponents = varied(groups.abs().amax(-1, keepdim=True) / 6).log2().round()
        codes, expanded = to_e2m1(groups, exponents.exp2())
        return {name: codes, "weight_scale": (exponents[..., 0] + 127).to(torch.uint8)}, expanded

    return layout
