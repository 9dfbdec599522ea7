"""What bounds a job's speed: its matrix products on distinct tokens, and the rate that the device reaches."""

import statistics
import time
from typing import Any

import torch

from trl_dpo_ext.compat.wrappers import language_model
from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.models.families import backbone
from trl_dpo_ext.tree.build import build_tree, find_targets


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second in a large square product, the median of ten."""
    width, repeats = (8192, 20) if device.type == "cuda" else (2048, 1)
    matrix, rates = torch.randn(width, width, device=device, dtype=dtype), []
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix
        product[0, 0].item()  # Waits for the device.
        rates.append(repeats * 2 * width**3 / (time.perf_counter() - start))
    return statistics.median(rates)


def _passes(module: Any, training: bool) -> int:
    """The reference's, the policy's, and one each for the gradients of the input and of the weight."""
    return 2 + training * (1 + module.weight.requires_grad)


def operations(trainer: Any, step_size: int, training: bool) -> int:
    """For one cold epoch of a dense model with full attention."""
    base = language_model(trainer.model)
    config, head = base.config, base.get_output_embeddings()
    linears = [(name, m) for name, m in backbone(base).named_modules() if isinstance(m, torch.nn.Linear)]
    per_token = sum(2 * m.weight.numel() * (_passes(m, training) - ("lora_" in name)) for name, m in linears)
    per_key = 4 * config.hidden_size * config.num_hidden_layers * (2 + 2 * training)
    groups, total = [group_from_row(row, trainer.args.max_length) for row in trainer.train_dataset], 0
    for step in (groups[start : start + step_size] for start in range(0, len(groups), step_size)):
        sequences = [tokens for group in step for tokens in group.sequences]
        tree = build_tree(sequences)
        targets = find_targets(sequences, [at for group in step for at in group.scored], tree.paths)
        total += per_token * len(tree.tokens) + per_key * int((tree.positions + 1).sum())
        total += 2 * head.weight.numel() * _passes(head, training) * len(targets.tokens)
    return total
