"""A tiny twin of any type of model, in which whatever could leak between the branches of a tree does so loudly.

A twin keeps each kind of layer of its type's default config. Widths shrink, windows and thresholds come below the
length of the test's sequences, and weights that start at zero or decay fast get values that matter.
"""

import copy
import itertools
import re

import numpy as np
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from trl_dpo_ext.types import Group, Pack

CAUSAL, MULTIMODAL = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), set(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
VOCABULARY, REACH, HEADS = 260, 7, 2
EXPERTS_PER_TOKEN = r"per_tok|^(moe_)?top_?k(_experts)?$|^moe_k$"
# The new value of each whole number whose name matches. The first match counts.
SIZES = {
    r"^(unpadded_)?vocab_size": VOCABULARY,
    r"intermediate_size|ffn|^(n_inner|dff|dim_ff|d_inner|feed_forward_size)$": 24,
    EXPERTS_PER_TOKEN: 2,
    r"^(num|n|moe_num)_(local_|routed_)?experts$|^zero_expert_num$": 4,
    r"^(n_groups?|topk_group|mamba_n_?groups|num_expert_group|o_groups)$": 1,
    r"(lora|laurel)_rank$|^hidden_size_per_layer_input$": 8,
    r"^linear_.*head_dim$|state_size$|d_state$|^(mamba_)?chunk_size$": 8,
    r"^linear_num_.*heads$|^index_n_heads$": HEADS,
    r"^((num|n)_heads?|(num|decoder|swa_num)_attention_heads)$": HEADS,
}
WIDTHS = r"^(hidden_size|n_embd|d_model|embed_dim|word_embed_proj_dim|embedding_size|out_hidden_size|lru_width)$"
HEAD_WIDTHS = r"^(|global_|swa_|v_|qk_rope_|qk_nope_)head_dim$|^kv_channels$"
REACHES = r"window(_size|_len)?$|^attention_chunk_size$|^local_attention$|floor|^index_topk$|^indexer_budget$"
# What these do to the logits is invisible at their usual values.
LOGIT_SETTINGS = {
    **dict.fromkeys(("logit_scale", "logits_scaling", "output_multiplier", "lm_head_multiplier"), 0.7),
    "logits_mup_width_multiplier": 0.7,
    **dict.fromkeys(("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"), 3.0),
}
# Default configs that leave these empty cannot be built.
UNSET = {"num_key_value_heads": HEADS, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
SHARED_KEYS = {
    "num_hidden_layers": 8,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
}
# Where the default config lacks a kind of layer that real checkpoints have, or cannot be built.
CHANGES = {
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": {"num_hidden_layers": 3, "num_dense_layers": 1, "layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "gemma4_text": SHARED_KEYS,
    "gemma4": {"text_config": SHARED_KEYS},
    "bamba": {"num_hidden_layers": 3, "attn_layer_indices": [1]},
}


def _number(name, value, settings, width, head_width, in_tower):
    if re.search(WIDTHS, name):
        return width
    if head_width and re.search(HEAD_WIDTHS, name):
        return head_width
    if head_width and name in ("qk_head_dim", "rotary_dim"):
        return head_width * 2 if name == "qk_head_dim" else head_width // 2
    if re.search("key_value_heads|kv_heads|query_groups", name):
        return HEADS if value == settings.get("num_attention_heads") else 1
    if in_tower and re.search("^depth$", name):
        return 1
    if not in_tower and re.search(REACHES, name):
        return REACH
    return next((size for pattern, size in SIZES.items() if re.search(pattern, name)), value)


def _shallow(settings, fewest):
    """The first layers, up to where every list with an entry for each layer has shown all that it holds."""
    layers = settings.get("num_hidden_layers")
    if not isinstance(layers, int) or settings.get("num_kv_shared_layers"):
        return settings
    lists = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == layers}
    kept = min(layers, max([fewest, *(value.index(entry) + 1 for value in lists.values() for entry in value)]))
    new = settings | {name: value[:kept] for name, value in lists.items()} | {"num_hidden_layers": kept}
    if new.get("per_layer_config"):
        new["per_layer_config"] = {layer: own for layer, own in new["per_layer_config"].items() if int(layer) < kept}
    return new


def _shrunk(settings, width, head_width, fewest_layers, in_tower=False):
    new = {}
    for key, value in _shallow(settings, 1 if in_tower else fewest_layers).items():
        name, numbers = str(key), value if isinstance(value, list) else [value]
        if isinstance(value, dict) and "label" not in name:
            value = _shrunk(value, width, head_width, fewest_layers, in_tower or bool(re.search("vision|audio", name)))
        elif re.search(r"(pad|bos|eos)_token_id$|pad_index", name):
            value = None if value is None else 0
        elif value is None and name in (*UNSET, "head_dim"):
            value = UNSET.get(name, head_width)
        elif name == "mrope_section" and head_width:
            pairs = int(head_width * settings.get("partial_rotary_factor", 1)) // 2
            value = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        elif name in LOGIT_SETTINGS:
            value = LOGIT_SETTINGS[name]
        elif isinstance(value, float) and re.search("drop|jitter", name):
            value = 0.0
        elif numbers and all(type(number) is int and number > 0 for number in numbers):
            numbers = [_number(name, number, settings, width, head_width, in_tower) for number in numbers]
            value = numbers if isinstance(value, list) else numbers[0]
        new[key] = value
    if "llama_4_scaling_beta" in new:  # Queries grow past this position.
        new["original_max_position_embeddings"] = REACH
    if "mamba_num_heads" in new:
        new |= {"mamba_num_heads": 4, "mamba_head_dim": 8}
    inner = width * (new.get("mamba_expand") or new.get("expand") or 2)
    if "mamba_n_heads" in new:
        new |= {"mamba_n_heads": 4, "mamba_d_head": inner // 4} | (
            {"mamba_d_ssm": inner} if "mamba_d_ssm" in new else {}
        )
    return new | ({"num_heads": 4, "head_dim": inner // 4} if new.get("model_type") == "mamba2" else {})


def _with_window(settings):
    """Many types have a window that is off by default."""
    text = settings.get("text_config") or settings
    if "sliding_window" in text:
        text["sliding_window"] = REACH
        text |= {"use_sliding_window": True} if "use_sliding_window" in text else {}
        if set(text.get("layer_types") or ()) == {"full_attention"}:
            text["layer_types"][0] = "sliding_attention"
    return settings


@torch.no_grad()
def _made_loud(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):  # A slow decay, so that a state lasts.
            weight.copy_(0.3 * noise - 2)
        elif weight.ndim < 2:
            weight.add_(0.1 * noise)
        else:
            weight.copy_(
                noise * (0.4 if "conv" in name and weight.ndim == 3 else 0.6 / max(weight.size(-1), 32) ** 0.5)
            )
    return model


def twin(model_type, **changes):
    """Raises `ValueError` if no way to shrink this type gives a model that runs."""
    auto = AutoModelForImageTextToText if model_type in MULTIMODAL else AutoModelForCausalLM
    failures = []
    # Rotary sections tie some types to their own width of a head.
    for fewest_layers, (width, head_width) in itertools.product(
        (4, 1000), ((32, 16), (64, 32), (64, None), (256, None))
    ):
        try:
            default = AutoConfig.for_model(model_type, **copy.deepcopy(CHANGES.get(model_type, {}) | changes))
            settings = _with_window(_shrunk(default.to_dict(), width, head_width, fewest_layers))
            if model_type == "gemma3":  # Its class leaves out the cap, which no checkpoint has.
                settings["text_config"]["final_logit_softcapping"] = None
            options = {"attn_implementation": "eager", "dtype": torch.float32}
            with torch.device("meta"):
                size = auto.from_config(type(default).from_dict(copy.deepcopy(settings)), **options).num_parameters()
            assert size < 5e7, f"{size:,} weights"
            torch.manual_seed(0)
            model = _made_loud(auto.from_config(type(default).from_dict(settings), **options)).eval()
            with torch.no_grad():
                assert model(input_ids=torch.arange(4, 24)[None], use_cache=False).logits.isfinite().all()
            return model
        except Exception as error:
            failures.append(f"{type(error).__name__}: {str(error).strip()[:120]}")
    raise ValueError(f"No twin of {model_type}: {set(failures)}")


def forest(scale=1):
    """Two rows with one system prompt, whose second has answers that open alike; and one row that shares nothing."""
    rng = np.random.default_rng(0)

    def text(length):
        return rng.integers(4, 200, length * scale).astype(np.int32)

    system, opening = text(3), text(1)
    rows = [
        (np.r_[system, text(8)], [text(9), text(2)]),
        (np.r_[system, text(1)], [np.r_[opening, text(2)], np.r_[opening, text(9)]]),
        (text(2), [text(1), text(3)]),
    ]
    return Pack(
        [
            Group([np.r_[p, a] for a in answers], [len(p) + np.arange(len(a)) for a in answers], [(0, 1)])
            for p, answers in rows
        ]
    )


def one_at_a_time(model, pack):
    """Shape (rows, 2), from the model's own forward pass."""
    logps = []
    for tokens, scored in (each for group in pack.groups for each in zip(group.sequences, group.scored, strict=True)):
        ids = torch.tensor(tokens, dtype=torch.long, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        logps.append(logits.float().log_softmax(-1)[scored - 1, ids[scored]].sum())
    return torch.stack(logps).view(-1, 2)


def with_gradient(model, logps):
    """The log-probabilities, and the gradient of a sum of them in which no two count alike."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    factors = torch.linspace(-1, 2, logps.numel(), device=logps.device)
    gradients = torch.autograd.grad(logps.flatten() @ factors, weights, materialize_grads=True)
    return logps.detach(), torch.cat([gradient.flatten().float() for gradient in gradients])


def long_pairs():
    """Prompts of more than two chunks of a scan, whose first is the same in all."""
    return tiny.pairs(6).map(lambda row: {"prompt": "A system prompt for every one of the rows. " + row["prompt"] * 3})


def lora():
    """On the projections into each kind of mixer. PEFT refuses Mamba's projection out of it."""
    return tiny.lora(target_modules=r"(?!.*(vision|visual|audio)).*\.([qv]_proj|in_proj\w*|down_proj|w2)")
