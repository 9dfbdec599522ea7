"""What a mixture of experts needs for its load-balancing loss."""

from collections.abc import Sequence

import torch
from torch import Tensor


def router_load(router_logits: Sequence[Tensor], counts: Tensor, top_k: int) -> Tensor:
    """Shape (2, experts): the tokens sent to each expert, and its summed probability. A node counts `counts` times."""
    load = counts.new_zeros(2, router_logits[0].size(-1))
    for logits in router_logits:
        probabilities = logits.to(counts.device).softmax(-1)
        sent = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        load = load + (torch.stack([sent, probabilities]).float() * counts[:, None]).sum(1)
    return load
