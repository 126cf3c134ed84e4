"""MTP and EAGLE-3: one layer whose row t pairs the target's state at t with token t + 1."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama as llama

from parity.drafters import Drafter


class Chained(Drafter):
    def features(self, trace):
        """What stands for the target's state at each position."""
        raise NotImplementedError

    def rows(self, features, embeddings, positions, mask):
        """Each row's feature for the row after it, and its input to the head."""
        raise NotImplementedError

    def embed(self, trace, tokens):
        return trace.embed(tokens)

    def forward(self, trace, run):
        """The rounds branch off the sequence, and a pass adds one row to every branch."""
        features, tokens = self.features(trace)[:-1], trace.tokens[1:]
        positions = torch.arange(len(tokens))
        visible = positions <= positions[:, None]
        tips, outputs = run.anchors - 1, []
        for drafts in run.drafts.T:
            inputs = (features, self.embed(trace, tokens), positions, visible[None])
            [carried], [output] = self.rows(*(x[None] for x in inputs))
            outputs.append(output[tips])
            features = torch.cat([features, carried[tips]])
            tokens = torch.cat([tokens, drafts])
            positions = torch.cat([positions, positions[tips] + 1])
            grown = torch.cat([visible[tips], torch.eye(len(tips), dtype=torch.bool)], 1)
            visible = torch.cat([F.pad(visible, (0, len(tips))), grown])
            tips = torch.arange(len(tokens) - len(tips), len(tokens))
        return torch.stack(outputs, 1)


class Mtp(Chained):
    def __init__(self, target):
        super().__init__()
        decoder = target.get_decoder()
        config, width = decoder.config, decoder.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(decoder.norm)(width, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * width, width, bias=False)
        like = config.layer_types.index("full_attention")
        self.layers = nn.ModuleList([type(decoder.layers[like])(config, like)])
        self.rotary = type(decoder.rotary_emb)(config)

    def features(self, trace):
        return trace.output

    def rows(self, features, embeddings, positions, mask):
        pair = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(features)]
        x = self.fc(torch.cat(pair, -1))
        if hasattr(self.rotary, "mrope_section"):
            positions = positions.expand(3, 1, -1)
        angles = self.rotary(x, positions)
        y = self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))
        return y, y


class Eagle3(Chained):
    def __init__(self, settings, target, own_embedding):
        super().__init__()
        config = transformers.LlamaConfig(**settings, attn_implementation="sdpa")
        width, tapped = config.hidden_size, target.get_decoder().config.hidden_size

        def norm(size=width):
            return llama.LlamaRMSNorm(size, config.rms_norm_eps)

        self.taps = self.tapped_layers(settings, len(target.get_decoder().layers))
        self.norm_before_residual = settings.get("norm_before_residual", False)
        self.norm_output = settings.get("norm_output", False)
        self.fc_norm = nn.ModuleList(
            norm(tapped) if settings.get("fc_norm") else nn.Identity() for _ in self.taps
        )
        self.fc = nn.Linear(3 * tapped, width, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = norm()
        attention = self.midlayer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(attention, name).out_features
            setattr(attention, name, nn.Linear(2 * width, outputs, bias=False))
        self.norm = norm()
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        self.embed_tokens = nn.Embedding(config.vocab_size, width) if own_embedding else None
        self.rotary = llama.LlamaRotaryEmbedding(config)

        kept = torch.randperm(config.vocab_size)[: config.draft_vocab_size].sort().values
        self.d2t = nn.Buffer(kept - torch.arange(len(kept)))
        self.t2d = nn.Buffer(torch.isin(torch.arange(config.vocab_size), kept))

    @staticmethod
    def tapped_layers(settings, depth):
        key = "eagle_aux_hidden_state_layer_ids"
        if key in settings:
            return [layer - 1 for layer in settings[key]]  # These count layers' inputs.
        return settings.get("eagle_config", {}).get(key, [1, depth // 2 - 1, depth - 4])

    def features(self, trace):
        pairs = zip(self.fc_norm, self.taps, strict=True)
        return self.fc(torch.cat([norm(trace.residuals[tap]) for norm, tap in pairs], -1))

    def embed(self, trace, tokens):
        return (self.embed_tokens or trace.embed)(tokens)

    def rows(self, features, embeddings, positions, mask):
        layer = self.midlayer
        normed = layer.hidden_norm(features)
        x = torch.cat([layer.input_layernorm(embeddings), normed], -1)
        angles = self.rotary(x, positions)
        attended, _ = layer.self_attn(x, position_embeddings=angles, attention_mask=mask)
        s = (normed if self.norm_before_residual else features) + attended
        s = s + layer.mlp(layer.post_attention_layernorm(s))
        y = self.norm(s)
        return (y if self.norm_output else s), y

    def head(self, target):
        return self.lm_head.weight

    def target_ids(self, columns):
        return columns + self.d2t[columns]
