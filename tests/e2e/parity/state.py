"""Makes transformers round its state as --kv-cache-dtype and --mamba-ssm-cache-dtype do."""

import contextlib
import sys
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

from parity.fp8 import E4M3, E4M3_MAX

PAGE = 64


def round_cache(model, scales: dict):
    """`scales` maps a layer's index to its keys' and values', one or one for each KV head."""

    def stored(x, scale):
        scale = torch.as_tensor(scale, dtype=torch.float32).view(-1, 1, 1)
        return (x.float() * (1 / scale)).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).float() * scale

    def attend(module, query, key, value, _mask, scaling, **_):
        key, value = map(stored, (key, value), scales.get(module.layer_idx, (1, 1)))
        out = F.scaled_dot_product_attention(
            query.float(), key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return out.to(query.dtype).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("fp8_cache", attend)
    model.config._attn_implementation = "fp8_cache"


@contextlib.contextmanager
def rounded_recurrent_state(model, dtype):
    """At each page's end, as on every back end. Those differ in where else they round."""
    module = sys.modules[type(model).__module__]
    rule = module.torch_chunk_gated_delta_rule

    def by_pages(query, key, value, g, beta, **settings):
        outputs, state = [], None
        for page in zip(*(x.split(PAGE, 1) for x in (query, key, value, g, beta)), strict=True):
            carried = {"initial_state": state, "output_final_state": True}
            out, state = rule(*page[:3], g=page[3], beta=page[4], **settings | carried)
            outputs.append(out)
            state = state.to(dtype).float()
        return torch.cat(outputs, 1), state

    with mock.patch.object(module, "torch_chunk_gated_delta_rule", side_effect=by_pages) as patched:
        yield
    assert patched.called
