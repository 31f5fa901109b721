"""Four Llama layers with random weights: what is asked of them, and the ways to run them."""

import torch
from transformers import LlamaConfig, LlamaModel, StaticCache

import fp8ir

WIDTHS = {"1B": (2048, 8192, 32, 8), "8B": (4096, 14336, 32, 8)}
"""Hidden size, MLP size, query heads, and key and value heads."""
LAYERS, CACHE_TOKENS, TOKENS, TRAINING_BATCH = 4, 256, 4096, 2


def build(width, device):
    hidden, intermediate, heads, groups = WIDTHS[width]
    config = LlamaConfig(
        vocab_size=16,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        max_position_embeddings=TOKENS,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return LlamaModel._from_config(config, dtype=torch.bfloat16)


def _embeddings(model, batch, tokens):
    torch.manual_seed(1)
    return torch.randn(batch, tokens, model.config.hidden_size, dtype=torch.bfloat16, device=model.device)


class Decode:
    """One token for each sequence, into a static cache that starts half full."""

    training, calls = False, 100

    def __init__(self, model, batch):
        config, self.x = model.config, _embeddings(model.eval(), batch, 1)
        self.cache = StaticCache(config, max_cache_len=CACHE_TOKENS)
        self.cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, self.x.dtype, self.x.device)
        for layer in self.cache.layers:
            layer.keys.normal_()
            layer.values.normal_()

    def restart(self):
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(CACHE_TOKENS // 2)

    @torch.no_grad()
    def __call__(self, model):
        return model(inputs_embeds=self.x, past_key_values=self.cache).last_hidden_state


class Prefill:
    """One prompt, whose keys and values go into a new cache."""

    training, calls = False, 4

    def __init__(self, model):
        self.x = _embeddings(model.eval(), 1, TOKENS)

    def restart(self):
        pass

    @torch.no_grad()
    def __call__(self, model):
        return model(inputs_embeds=self.x, use_cache=True).last_hidden_state


class Train:
    """The forward and the backward pass. An optimizer would add the same time to every contender."""

    training, calls = True, 4

    def __init__(self, model):
        self.x = _embeddings(model.train(), TRAINING_BATCH, TOKENS // TRAINING_BATCH).requires_grad_()
        self.gradient = torch.randn_like(self.x)

    def restart(self):
        pass

    def __call__(self, model):
        model.zero_grad()
        self.x.grad = None
        model(inputs_embeds=self.x, use_cache=False).last_hidden_state.backward(self.gradient)
        return self.x.grad


def _torchao(model, training, recipe="rowwise", fast_accum=True):
    """Inductor keeps its defaults. The tuning that torchao would switch on for inference takes minutes."""
    if training:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe))
        return
    from torchao import quantization
    from torchao.float8.inference import Float8MMConfig

    granularity = quantization.PerRow() if recipe == "rowwise" else quantization.PerTensor()
    config = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=granularity, mm_config=Float8MMConfig(use_fast_accum=fast_accum), set_inductor_config=False
    )
    quantization.quantize_(model, config)


def _fp8ir(model, training, recipe="rowwise", **options):
    fp8ir.quantize_model(model, recipe, training=training, progress=False, **options)


CONTENDERS = {
    "bf16": (None, {}),
    "torchao": (_torchao, {}),
    "torchao-promoted": (_torchao, {"fast_accum": False}),
    "torchao-tensor": (_torchao, {"recipe": "tensorwise"}),
    "fp8ir": (_fp8ir, {}),
    "fp8ir-fast": (_fp8ir, {"fast_accum": True}),
    "fp8ir-tensor": (_fp8ir, {"recipe": "tensorwise", "fast_accum": True}),
    "fp8ir-weights": (_fp8ir, {"weight_only": True}),
}
"""How each converts the model. Those named fp8ir are compiled by fp8ir, and the others by Inductor."""

_DECODERS = ("bf16", "torchao", "fp8ir", "fp8ir-weights")
_PREFILLERS = ("bf16", "torchao", "torchao-promoted", "fp8ir", "fp8ir-fast")
CASES = {
    "train/1B": ("1B", Train, (), ("bf16", "torchao", "torchao-tensor", "fp8ir", "fp8ir-tensor")),
    **{f"prefill/{width}": (width, Prefill, (), _PREFILLERS) for width in WIDTHS},
    **{f"decode/{width}/{batch}": (width, Decode, (batch,), _DECODERS) for width in WIDTHS for batch in (1, 16)},
}
"""The width, the task and its arguments, and the contenders."""
