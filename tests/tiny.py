"""Tiny models, data and trainers, and the plain computation that the fast one is compared with."""

import copy
import functools
import random

import numpy as np
import older
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import trl_dpo_ext

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 260
TEMPLATE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
WINDOW = {"sliding_window": 7}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
PLAIN = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"use_sliding_window": True, **MIXED},
    "phi3": WINDOW,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.1, "dropout": 0.0},
    "mixtral": {"num_local_experts": 4, **EXPERTS, **WINDOW},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "use_sliding_window": True, **EXPERTS, **WINDOW},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "cohere": {"logit_scale": 0.5},
    "deepseek_v3": {
        "num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
        "first_k_dense_replace": 1, "moe_intermediate_size": 16, "q_lora_rank": 8, "kv_lora_rank": 8,
        "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6,
    },
    "olmo2": {},
    "smollm3": {"use_sliding_window": True, "no_rope_layers": [1, 0], **MIXED},
    "mistral": WINDOW,
    "gemma": {},
    "phi": {},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, **MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 4, **MIXED},
    "gpt_oss": {"num_local_experts": 4, **EXPERTS, **MIXED},
}  # fmt: skip
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
HYBRIDS = {
    "qwen3_next": {
        "num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, **EXPERTS, **LINEAR,
    },
    "qwen3_5_text": {**LINEAR, "head_dim": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1,
        "ssm_state_size": 4, "chunk_size": 8, "num_hidden_layers": None,
    },
}  # fmt: skip
PADDED = {
    "falcon": {"alibi": True, "head_dim": None},
    "bloom": {},
    "llama4_text": {
        "attention_chunk_size": 7, "intermediate_size_mlp": 48, "num_local_experts": 2, "router_aux_loss_coef": 0.0,
    },
}  # fmt: skip
FAMILIES = PLAIN | HYBRIDS | PADDED


@functools.cache
def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = ["<pad>", "<s>", "</s>", "<image>", *alphabet]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tokenizer():
    """One token for each byte. It adds no BOS."""
    return copy.deepcopy(_tokenizer())


def config(family="llama", **changes):
    settings = {
        "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256,
        "initializer_range": 0.1, "tie_word_embeddings": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
        **FAMILIES[family], **changes,
    }  # fmt: skip
    return AutoConfig.for_model(family, **{name: value for name, value in settings.items() if value is not None})


def model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    eager = {"attn_implementation": "eager"} if family in ("gemma2", "gpt_oss") else {}
    return AutoModelForCausalLM.from_config(config(family, **changes), **eager)


@torch.no_grad()
def nudged(original, size=0.02, seed=1):
    """A nearby model, so that margins are not all zero."""
    generator, other = torch.Generator().manual_seed(seed), copy.deepcopy(original)
    for parameter in other.parameters():
        if parameter.requires_grad:
            parameter.add_(size * torch.randn(parameter.shape, generator=generator).to(parameter))
    return other


def rows(count=8, seed=0):
    rng = random.Random(seed)

    def text(most):
        return "".join(rng.choices("abcdefgh ", k=rng.randint(1, most)))

    return [{"prompt": f"Q{i % 3}: {text(24)}?", "chosen": text(16), "rejected": text(16)} for i in range(count)]


def pairs(count=8, seed=0):
    return Dataset.from_list(rows(count, seed))


def settings(**changes):
    """With SGD at a rate of 1 and no clipping, a step changes the weights by exactly the gradient."""
    return {
        "output_dir": "out", "use_cpu": DEVICE == "cpu", "bf16": False, "report_to": "none", "save_strategy": "no",
        "disable_tqdm": True, "logging_steps": 1, "max_steps": 1, "per_device_train_batch_size": 8, "optim": "sgd",
        "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0, "dataloader_pin_memory": False,
        **changes,
    }  # fmt: skip


def build(policy=None, reference=None, data=None, *, cls=None, stock=False, trainer=None, **changes):
    package = trl if stock else trl_dpo_ext
    extra = {"processing_class": tokenizer(), **(trainer or {})}
    return (cls or package.DPOTrainer)(
        model() if policy is None else policy,
        reference,
        package.DPOConfig(**older.as_named_here(settings(**changes))),
        train_dataset=pairs() if data is None else data,
        **extra,
    )


def weights(module):
    return torch.cat([p.detach().flatten().cpu().float() for p in module.parameters() if p.requires_grad])


def run(policy=None, reference=None, data=None, **options):
    """Trains copies of the models, and returns the change in weights and the logs of the steps."""
    trainer = build(copy.deepcopy(policy), copy.deepcopy(reference), data, **options)
    before = weights(trainer.model)
    trainer.train()
    return weights(trainer.model) - before, [log for log in trainer.state.log_history if "loss" in log]


def error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()


def assert_same_run(ours, theirs, tolerance=1e-4):
    assert error(ours[0], theirs[0]) < tolerance
    assert len(ours[1]) == len(theirs[1])
    for our_log, their_log in zip(ours[1], theirs[1], strict=True):
        assert abs(our_log["loss"] - their_log["loss"]) < 1e-5 * max(1, abs(their_log["loss"]))


def assert_same_scores(table, expected):
    assert max(map(abs, expected["margin"])) > 1e-4
    for name in ("chosen_logps", "ref_chosen_logps", "ref_rejected_logps", "margin"):
        assert table[name][:] == pytest.approx(expected[name][:], abs=2e-4 if "logps" in name else 2e-5), name


def assert_matches_trl(policy, reference=None, data=None, **options):
    ours, theirs = (run(policy, reference, data, stock=stock, **options) for stock in (False, True))
    assert_same_run(ours, theirs)
    return ours[1], theirs[1]


def one_logp(module, prompt_ids, answer_ids):
    """The log-probability of an answer from the model's own forward pass, on that sequence alone."""
    ids = torch.tensor([[*prompt_ids, *answer_ids]], device=module.device)
    logps = module(input_ids=ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])
    return logps[len(prompt_ids) - 1 :].sum()


def row_logps(module, row):
    encode = _tokenizer().encode
    with torch.no_grad():
        return [one_logp(module, encode(row["prompt"]), encode(row[s] + "</s>")).item() for s in ("chosen", "rejected")]


def count_tokens(module):
    """A list that gets the size of each input to the model's embedding, and to those of its copies."""
    seen = []

    def hook(_, inputs, __):
        seen.append(inputs[0].numel())

    module.get_input_embeddings().register_forward_hook(hook)
    return seen


def lora(**changes):
    from peft import LoraConfig

    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **changes})


def vision_model():
    """A model that reads images, and its processor."""
    words, sizes = tokenizer(), {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    words.add_tokens(["<image>"], special_tokens=True)
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(num_hidden_layers=2, image_size=8, patch_size=4, **sizes)
    both = transformers.LlavaConfig(vision_config=vision, text_config=config(), image_token_id=3)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = transformers.LlavaProcessor(images, words, 4, "default", num_additional_image_tokens=1)
    return transformers.LlavaForConditionalGeneration(both), processor


def vision_pairs(image_counts=(1,) * 8):
    """Every third prompt is far longer than the rest."""
    rng, data = np.random.default_rng(0), rows(len(image_counts))
    for index, (row, count) in enumerate(zip(data, image_counts, strict=True)):
        row["prompt"] = "<image>" * count + row["prompt"] + "long " * 30 * (index % 3 == 1)
        row["images"] = [Image.fromarray(rng.integers(255, size=(8, 8, 3), dtype=np.uint8)) for _ in range(count)]
    return Dataset.from_list(data)


def reward_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return transformers.AutoModelForSequenceClassification.from_config(config(family, **{"num_labels": 1} | changes))


def reward_trainer(model=None, data=None, *, cls=None, stock=False, trainer=None, **changes):
    package = trl if stock else trl_dpo_ext
    return (cls or package.RewardTrainer)(
        reward_model() if model is None else model,
        package.RewardConfig(**settings(**changes)),
        train_dataset=pairs() if data is None else data,
        **{"processing_class": tokenizer(), **(trainer or {})},
    )


def one_reward(module, text):
    """From the model's own forward pass, on that text and an end token alone."""
    return module(input_ids=torch.tensor([_tokenizer().encode(text + "</s>")], device=module.device)).logits[0, 0]
