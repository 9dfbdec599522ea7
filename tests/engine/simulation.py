"""Real model sizes on a card that does not exist: fake tensors have shapes and dtypes, but no memory."""

import contextlib
import weakref

import emulation
import numpy as np
import peft
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.engine import memory
from trl_dpo_ext.engine.head import LanguageHead
from trl_dpo_ext.engine.precision import Precision
from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.parallel.ranks import Ranks
from trl_dpo_ext.trainers.planner import Planner
from trl_dpo_ext.types import Pack


def dense(family, hidden, inner, layers, heads, tied, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 128}
    return family, sizes | {"num_attention_heads": heads, "num_key_value_heads": 8, "tie_word_embeddings": tied} | more


SHAPES = {
    "3B": dense("llama", 3072, 8192, 28, 24, True, vocab_size=128_256),
    "8B": dense("qwen3", 4096, 12_288, 36, 32, False),
    "14B": dense("qwen3", 5120, 17_408, 40, 40, False),
}


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it held at once."""

    def __init__(self, model):
        super().__init__()
        self.known = weakref.WeakSet(weight.untyped_storage() for weight in model.parameters())
        self.now = self.most = 0

    def add(self, size):
        self.now += size
        self.most = max(self.most, self.now)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result


def step_of(pairs, prompt, answer):
    rng = np.random.default_rng(0)
    lengths = {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": answer}
    rows = [{name: rng.integers(50_000, size=n).tolist() for name, n in lengths.items()} for _ in range(pairs)]
    return Pack([group_from_row(row, None) for row in rows])


def simulate(patch, shape, dtype, adapter, copies, batch, sharding=memory.Sharding(), card=84.3e9):  # noqa: B008
    """A step's packs when `copies` times the weights are on the card, and its peak as a share of the card."""
    family, sizes = SHAPES[shape]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), dtype=dtype)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=adapter)) if adapter else model
    held = copies * sum(weight.nbytes for weight in model.parameters())
    for name, value in {"CPU_TARGET": memory.ACCELERATOR_TARGET, "CPU_ROOM": card}.items():
        patch.setattr(memory, name, value)
    patch.setattr(memory, "free_bytes", lambda _: int(card - held))
    # Triton's kernels allocate nothing, and a GPU sums products into fp32 without a copy.
    for name in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
        patch.setattr(f"trl.kernels.chunked_logprob.{name}", lambda *_, **__: None)
    precision = Precision(torch.device("cpu"), None if sharding.stage else torch.bfloat16)
    scorer = Scorer(precision, tree=True, head=LanguageHead(triton_on="cpu"), kernels=emulation.AMPERE.tree)
    with FakeTensorMode(allow_non_fake_inputs=True):
        twins = {}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                twin = torch.nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
                setattr(module, name, twins.setdefault(weight, twin))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        model.activation_checkpointing_enable()
        with precision.without_adapter_casts(model):
            planner = Planner(model, scorer, Ranks(), sharding, contextlib.nullcontext)
            packs = planner.plan([batch], keep_batches=False).packs
            largest = max(packs, key=lambda pack: len(pack.groups))
            with Peak(model) as peak, planner.recomputing(largest):
                for weight in (weight for weight in model.parameters() if weight.requires_grad):
                    if sharding.stage < 2:  # From the step's earlier packs.
                        weight.grad = torch.empty_like(weight)
                    else:
                        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
                scorer(model, largest).chosen_logps.sum().backward()
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    shards = (sharding.stage >= 2) * sharding.gradient_share * trained + 2 * sharding.buffer_weights
    return packs, (held + shards + peak.most) / card
