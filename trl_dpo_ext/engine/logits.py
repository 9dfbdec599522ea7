"""The output head, on scored tokens only and in chunks, so that no batch of logits ever exists."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models.families import Transform
from .wide import plain

CHUNK_BYTES = 48 << 20
# Up to this much of the softmax is kept for the backward pass, which saves computing it again.
KEPT_BYTES = 192 << 20
SLICE = 4096  # Rows of the weight.


class TokenScores(NamedTuple):
    logps: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top1: Tensor
    log_sum_sq: Tensor  # log of the sum of squared probabilities, for WPO.


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: Transform) -> Tensor:
    logits = torch.nn.functional.linear(hidden, weight, bias).float()
    if transform.scale != 1:
        logits.mul_(transform.scale)
    return logits.div_(transform.softcap).tanh_().mul_(transform.softcap) if transform.softcap else logits


def _slope(logits: Tensor, transform: Transform) -> Tensor | float:
    """The derivative of the logits by the linear layer's output."""
    return transform.scale * (1 - (logits / transform.softcap) ** 2) if transform.softcap else transform.scale


class _Direction(NamedTuple):
    """The derivative of each token's negative log-probability by the linear layer's output.

    The target's entry is by far the largest, so it stays in fp32, out of the matrix that may be in half precision.
    """

    others: Tensor
    own: Tensor

    @classmethod
    def of(cls, probabilities: Tensor, targets: Tensor, slope: Tensor | float, dtype: torch.dtype) -> "_Direction":
        """Overwrites `probabilities`."""
        at = targets[:, None]
        matrix = probabilities.scatter_(1, at, probabilities.gather(1, at) - 1)
        if isinstance(slope, Tensor) or slope != 1:
            matrix.mul_(slope)
        own = matrix.gather(1, at)
        return cls(matrix.scatter_(1, at, 0).to(dtype), own)

    def pull(self, cast_weight: Tensor, target_weights: Tensor) -> Tensor:
        """The same derivative, by the hidden state."""
        return self.others @ cast_weight + self.own * target_weights


def _cast(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, vocabulary: int | None
) -> tuple[Tensor, Tensor | None]:
    return weight[:vocabulary].to(dtype), None if bias is None else bias[:vocabulary].to(dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """In slices, since a half-precision product and its copy in fp32 would each be as large as the head's weight."""
    for rows, part in zip(total.split(SLICE), left.split(SLICE), strict=True):
        rows += part @ right


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: tuple[Transform, torch.dtype, bool, bool],
    ) -> tuple[Tensor, ...]:
        transform, dtype, details, training = options
        w, b = _cast(weight, bias, dtype, transform.vocabulary)
        ctx.rows, ctx.kept = max(CHUNK_BYTES // (4 * len(w)), 128), []
        ctx.transform, ctx.dtype, ctx.frozen = transform, dtype, not any(ctx.needs_input_grad[1:3])
        # A cast is kept for the backward pass. The weight itself is not, since ZeRO-3 releases it in between.
        ctx.cast = (w, b) if training and not ctx.frozen and bias is None and dtype != weight.dtype else None
        chunks, pulls = [], []
        for h, t in zip(hidden.split(ctx.rows), targets.split(ctx.rows), strict=True):
            logits = _logits(h.to(dtype), w, b, transform)
            slope = _slope(logits, transform) if training else 1.0
            entropy = mean = top1 = log_sum_sq = logits.new_zeros(len(h))
            if details:
                mean, top1 = logits.mean(-1), (logits.argmax(-1) == t).float()
            logps = torch.log_softmax(logits, -1, out=logits)
            chosen = logps.gather(1, t[:, None])[:, 0]
            if details or training:
                probabilities = logps.exp()
            if details:
                entropy = -logps.mul_(probabilities).sum(-1)
                log_sum_sq = 2 * torch.linalg.vector_norm(probabilities, dim=-1).log()
            chunks.append((chosen, entropy, mean, top1, log_sum_sq))
            if training and ctx.frozen:
                # A token's gradient is a scalar times this vector, so a frozen head is never needed again.
                pulls.append(_Direction.of(probabilities, t, slope, dtype).pull(w, weight[t]))
            elif training and len(chunks) * ctx.rows * len(w) * dtype.itemsize <= KEPT_BYTES:
                ctx.kept.append(_Direction.of(probabilities, t, slope, dtype))
        if training:
            ctx.save_for_backward(*([torch.cat(pulls)] if ctx.frozen else [hidden, weight, bias, targets]))
        outputs = tuple(torch.cat(parts) for parts in zip(*chunks, strict=True))
        ctx.mark_non_differentiable(*outputs[1:])
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        factor = -grad[:, None]
        if ctx.frozen:
            return ctx.saved_tensors[0] * factor, None, None, None, None
        hidden, weight, bias, targets = ctx.saved_tensors
        w, b = ctx.cast or _cast(weight, bias, ctx.dtype, ctx.transform.vocabulary)
        ctx.cast = None
        grad_weight = torch.zeros(weight.shape, device=w.device)
        grad_bias = None if bias is None else torch.zeros(bias.shape, device=w.device)
        grad_hidden = []
        for h, t, f in zip(hidden.split(ctx.rows), targets.split(ctx.rows), factor.split(ctx.rows), strict=True):
            if ctx.kept:
                direction = ctx.kept.pop(0)
            else:
                logits = _logits(h.to(w.dtype), w, b, ctx.transform)
                slope = _slope(logits, ctx.transform)
                direction = _Direction.of(torch.softmax(logits, -1, out=logits), t, slope, w.dtype)
            grad_hidden.append(direction.pull(w, weight[t]) * f)
            if w.dtype == torch.float32:
                grad_weight[: len(w)].addmm_(direction.others.T, h * f)
            else:
                _add_product(grad_weight[: len(w)], direction.others.T, (h * f).to(w.dtype))
            grad_weight.index_add_(0, t, direction.own * f * h)
            if grad_bias is not None:
                grad_bias[: len(w)] += f[:, 0] @ direction.others.float()
                grad_bias.index_add_(0, t, (direction.own * f)[:, 0])
        return torch.cat(grad_hidden), grad_weight, grad_bias, None, None


# Both heads give the scores of `targets` from `hidden`, shape (tokens, width). Without `details`, only `logps` counts.


@torch.compiler.disable
def triton_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform, details: bool = True
) -> TokenScores:
    """TRL's head, whose Triton kernels fuse the passes over the logits."""
    from trl.kernels import ChunkedLogProbFunction

    wanted = ("log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
    columns = 32_768 if torch.is_grad_enabled() else 8192  # Scoring has fp32 logits, and no weight gradient to sum.
    options = 1.0, columns, transform.softcap, transform.scale, wanted
    if transform.vocabulary:
        weight, bias = _cast(weight, bias, weight.dtype, transform.vocabulary)
    logps, entropy, log_sum_sq, mean, top1, *_ = ChunkedLogProbFunction.apply(hidden, weight, bias, targets, *options)
    return TokenScores(logps, entropy.detach(), mean.detach(), top1.float(), log_sum_sq.detach())


@torch.compiler.disable
def chunked_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform, details: bool = True
) -> TokenScores:
    """In plain PyTorch."""
    kind, dtype = hidden.device.type, torch.promote_types(hidden.dtype, weight.dtype)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
    with torch.autocast(kind, enabled=False):
        options = transform, dtype, details, torch.is_grad_enabled()
        return TokenScores(*_Head.apply(plain(hidden), weight, bias, targets, options))
