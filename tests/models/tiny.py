"""Small random models of real architectures."""

import pytest
import torch

VOCABULARY = 96
_DECODER = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
_MODELS = {
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}),
    "t5": ("T5ForConditionalGeneration", {"d_model": 64, "d_ff": 160, "d_kv": 16, "num_heads": 4, "num_layers": 1}),
    "bert": ("BertForMaskedLM", {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {**_DECODER, "moe_intermediate_size": 48, "num_experts": 4, "num_experts_per_tok": 2},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**_DECODER, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}),
}
NAMES, MIXTURES = tuple(_MODELS), ("qwen3_moe", "gpt_oss")


def model(name, **changes):
    kind = getattr(pytest.importorskip("transformers"), _MODELS[name][0])
    depth = {} if name == "t5" else {"num_hidden_layers": 1}
    return kind(kind.config_class(vocab_size=VOCABULARY, **{**depth, **_MODELS[name][1], **changes})).eval()


def experts(name, device):
    """A layer's experts with its inputs, of which none goes to the third expert."""
    module = model(name, experts_implementation="eager").model.layers[0].mlp.experts
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    index = torch.tensor([0, 1, 3])[torch.rand(11, 3).argsort()[:, :2]].to(device)
    x, weights = (each.to(device).requires_grad_() for each in (torch.randn(11, 64), torch.rand(11, 2)))
    return module.to(device), (x, index, weights)


def inputs(model, tokens=9):
    ids = torch.randint(VOCABULARY, (2, tokens), generator=torch.Generator().manual_seed(1)).to(model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return {"input_ids": ids, **decoder}


@torch.no_grad()
def logits(model):
    return model(**inputs(model)).logits


def snr(actual, expected):
    """In dB. One e4m3 operand gives about 31, and a product of two about 28."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))
