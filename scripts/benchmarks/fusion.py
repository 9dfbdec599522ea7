"""An ESTIMATE of what `torch_compile=True` saves on a GPU: the kernels and element-wise bytes of one decoder layer.

It counts one cold step: the reference's pass, and the policy's forward and backward pass. Unfused, each operation that
torch dispatches is a kernel. Fused, each node of Inductor's schedule is, and that is its schedule for a CPU. Attention
is FlashAttention's stand-in, and the fused backward pass runs it once more.
"""

from contextlib import nullcontext

import numpy as np
import peft
import torch
import torch._inductor.config
from harness import emulate_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen3Config

emulate_gpu()  # Before TRL defines its kernels.
# ruff: noqa: E402

from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.engine.fusing import Fuser
from trl_dpo_ext.engine.precision import Precision
from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.tree import attention
from trl_dpo_ext.tree.build import build_tree
from trl_dpo_ext.tree.index import TreeIndex, TreeKernels
from trl_dpo_ext.types import Pack

# Hidden size, MLP size, heads, and whether it has bf16 weights under LoRA.
SHAPES = {"Qwen3 0.6B, full": (1024, 3072, 16, False), "Qwen3 8B, LoRA": (4096, 12_288, 32, True)}
PAIRS, PROMPT, ANSWER = 2, 177, 266
KERNELS = TreeKernels(flash=True)


class Count(TorchDispatchMode):
    """Kernels, and the bytes that those other than products and attention read and write."""

    def __init__(self) -> None:
        super().__init__()
        self.total = np.zeros(2)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        if not (
            function.is_view or function.namespace == "prim" or name.startswith(("_unsafe_view", "empty", "new_empty"))
        ):
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            moved = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
            self.total += 1, 0 if name.startswith(("mm", "addmm", "bmm")) or "attn" in name else moved
        return result


def step(shape: tuple[int, int, int, bool], layers: int, pack: Pack, fuser: Fuser | None = None) -> np.ndarray:
    hidden, inner, heads, lora = shape
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads, "num_key_value_heads": 8}
    config = Qwen3Config(num_hidden_layers=layers, vocab_size=128, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if lora else torch.float32)
    model.enable_input_require_grads()  # So that the first layer is like the rest.
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if lora else model
    scorer = Scorer(Precision(torch.device("cpu"), torch.bfloat16), tree=True, kernels=KERNELS, fuser=fuser)
    count = Count()
    with nullcontext() if fuser else count, scorer.precision.without_adapter_casts(model):
        with torch.no_grad(), model.disable_adapter() if lora else nullcontext():
            scorer(model, pack)
        scorer(model, pack).chosen_logps.sum().backward()
    return count.total


def attention_in_a_fused_step(heads: int, pack: Pack) -> np.ndarray:
    tree = build_tree([tokens for group in pack.groups for tokens in group.sequences])
    inputs = [
        torch.randn(1, len(tree.tokens), n, 128).bfloat16().transpose(1, 2).requires_grad_() for n in (heads, 8, 8)
    ]
    index = TreeIndex(tree, KERNELS)
    with Count() as count:
        outputs = [attention._attend(index, *inputs, 0.1, None, None, None, 0.0) for _ in range(3)]
        torch.autograd.grad(outputs[-1], inputs, outputs[-1])
    return count.total


def fused_layer(shape: tuple[int, int, int, bool], pack: Pack) -> np.ndarray:
    total = attention_in_a_fused_step(shape[2], pack)

    def tally(nodes: list) -> list:
        for node in nodes:
            if not node.is_extern():
                total[:] += 1, node.get_read_write_buffers_sizes()
            elif "ExternKernelOut" in type(node.node).__name__:  # A product.
                total[0] += 1
        return nodes

    torch._dynamo.reset()
    with torch._inductor.config.patch(_post_fusion_custom_pass=tally, force_disable_caches=True):
        step(shape, 1, pack, Fuser("inductor"))
    return total


def main() -> None:
    rng, lengths = np.random.default_rng(0), {"prompt_ids": PROMPT, "chosen_ids": ANSWER, "rejected_ids": ANSWER}
    rows = [{name: rng.integers(128, size=length) for name, length in lengths.items()} for _ in range(PAIRS)]
    pack = Pack([group_from_row(row, None) for row in rows])
    for name, shape in SHAPES.items():
        plain, fused = step(shape, 2, pack) - step(shape, 1, pack), fused_layer(shape, pack)
        print(
            f"{name}, estimated: {plain[0]:.0f} kernels become {fused[0]:.0f}, and "
            f"{plain[1] / 1e9:.2f} GB become {fused[1] / 1e9:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
