import types

import numpy as np
import pytest
import tiny
import torch
from simulation import simulate, step_of

from trl_dpo_ext.engine import memory
from trl_dpo_ext.engine.activations import Activations, measure
from trl_dpo_ext.engine.memory import Room, Sharding, training_budget
from trl_dpo_ext.engine.packing import Budget

CUDA = [torch.device("cuda", index) for index in range(2)]
simulated = pytest.mark.skipif(tiny.DEVICE != "cpu", reason="simulates a GPU")


@pytest.mark.slow
@simulated
@pytest.mark.parametrize(
    ("shape", "dtype", "adapter", "copies", "sharding"),
    [
        ("3B", torch.float32, None, 4, Sharding()),
        ("8B", torch.bfloat16, None, 3, Sharding()),
        ("8B", torch.bfloat16, None, 3.02, Sharding()),
        ("14B", torch.float32, "all-linear", 1, Sharding()),
        ("14B", torch.bfloat16, None, 2, Sharding(2, 0, 10**9)),
    ],
    ids=["3B resumed", "8B resumed", "8B, a reference and 8-bit Adam", "14B fp32 LoRA", "14B with offload"],
)
def test_packs_fill_an_80_gb_card_and_do_not_overflow_it(monkeypatch, shape, dtype, adapter, copies, sharding):
    packs, peak = simulate(monkeypatch, shape, dtype, adapter, copies, step_of(32, 150, 50), sharding)
    assert len(packs) <= 5
    assert 0.85 < peak < 1


@pytest.mark.slow
@simulated
def test_8b_with_lora_in_fp32_recomputes_nothing_on_dialogue(monkeypatch):
    (pack,), peak = simulate(monkeypatch, "8B", torch.float32, "all-linear", 1, step_of(8, 150, 50))
    assert pack.recomputed == 0 and peak < 1


@pytest.mark.slow
@simulated
def test_a_long_row_recomputes_only_the_layers_that_it_must(monkeypatch):
    (pack,), peak = simulate(monkeypatch, "8B", torch.float32, "all-linear", 1, step_of(1, 4000, 1000))
    assert 0 < pack.recomputed < 36 and 0.75 < peak < 1


def test_the_fullest_card_of_a_device_map_decides():
    # Two layers of 100 bytes a token, one on each card. A recomputed layer keeps 10.
    first, second = ([[0, cost, 0] for cost in costs] for costs in ((100, 10, 10), (100, 100, 10)))
    activations = Activations([], {CUDA[0]: np.array(first), CUDA[1]: np.array(second)})
    assert Room({CUDA[0]: 50_000, CUDA[1]: 300_000}, share=1).capacities(activations).tolist() == [500, 3000, 5000]


def test_gradients_are_pending_on_the_device_of_their_weights():
    model = tiny.model()
    size = sum(weight.nbytes for weight in model.model.layers[1].parameters())
    whole = memory.pending_bytes(model, False, Sharding())
    model.model.layers[1].to("meta")
    assert memory.pending_bytes(model, False, Sharding())[model.device] == whole[model.device] - size


def test_smaller_packs_come_before_recomputation():
    capacities = np.array([500, 3000, 50_000])
    assert training_budget(capacities, CUDA[0], False, False) == Budget(3000, 3000, (500, 3000), most=50_000)
    assert training_budget(capacities, CUDA[0], True, False) == Budget(16_384, 50_000, (0, 0), most=50_000)
    assert training_budget(capacities, CUDA[0], True, True).target == 50_000
    assert [Budget(0, 0, (500, 3000)).recomputed(tokens) for tokens in (500, 501, 3001)] == [0, 1, 2]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gemma2"])
def test_a_short_pass_predicts_what_a_long_one_keeps(family):
    model, saved = tiny.model(family).train(), {}
    model.activation_checkpointing_enable()
    ids = torch.arange(250)[None]
    (costs,) = measure(model, lambda: model.base_model(ids[:, :61]), 61).costs.values()
    model.activation_checkpointing_disable()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.update({x.untyped_storage().data_ptr(): x}), print):
        model.base_model(ids)
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    kept = sum(x.untyped_storage().nbytes() for x in saved.values())
    # To two layers, the peak adds two more for the backward pass.
    assert costs[0] @ [1, 250, 250**2] == pytest.approx(2 * kept, rel=0.15)


def test_free_memory_on_other_devices(monkeypatch):
    mps = {"recommended_max_memory": 900, "current_allocated_memory": 200}
    monkeypatch.setattr(torch, "mps", types.SimpleNamespace(**{k: lambda v=v: v for k, v in mps.items()}))
    assert memory.free_bytes(torch.device("mps")) == 700
    for kind, allowed, expected in (("xpu", 1, 700), ("cuda", 1, 700), ("cuda", 0.5, 300)):
        answers = {
            "mem_get_info": (600, 1000),
            "memory_reserved": 300,
            "memory_allocated": 200,
            "get_per_process_memory_fraction": allowed,
        }
        with monkeypatch.context() as patch:
            for name, value in answers.items():
                patch.setattr(getattr(torch, kind), name, lambda _, value=value: value)
            assert memory.free_bytes(torch.device(kind)) == expected
