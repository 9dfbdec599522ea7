import pytest
import tiny
import torch
import transformers
from torch._dynamo.utils import counters

pytestmark = pytest.mark.slow
STEPS = {"data": tiny.pairs(16), "max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 0.1}


class Graphs(transformers.TrainerCallback):
    """How many graphs have been compiled by the end of each step."""

    def __init__(self):
        torch._dynamo.reset()
        counters.clear()
        self.counts = []

    def on_step_end(self, *_, **__):
        self.counts.append(counters["stats"]["unique_graphs"])


def compiled_run(policy, backend, adapter=False, **options):
    graphs, extra = Graphs(), {"peft_config": tiny.lora()} if adapter else {}
    compiling = {"torch_compile": True, "torch_compile_backend": backend, "ref_store": "off"}
    result = tiny.run(policy, **STEPS, **compiling, **options, trainer=extra | {"callbacks": [graphs]})
    return result, tiny.run(policy, **STEPS, **options, trainer=extra), graphs.counts


@pytest.mark.parametrize(
    ("family", "adapter", "checkpointing", "graphs"),
    [
        ("llama", False, False, 2),  # The reference's, and the policy's.
        ("llama", False, True, 2),
        ("llama", True, True, 3),  # The first layer's input has no gradient.
        ("gemma2", False, True, 4),  # With a window, and without.
        ("qwen3_5_text", False, True, 4),
        ("nemotron_h", False, False, 4),
    ],
)
def test_each_kind_of_layer_is_compiled_once_with_no_break(family, adapter, checkpointing, graphs):
    policy = tiny.model(family, **{"num_hidden_layers": 4} if family == "llama" else {})
    ours, plain, counts = compiled_run(policy, "aot_eager", adapter, activation_checkpointing=checkpointing)
    tiny.assert_same_run(ours, plain)
    assert not counters["graph_break"]
    assert counts == [graphs] * 4


def test_inductor_in_bf16_on_a_gpus_kernels(gpu):
    ours, plain, counts = compiled_run(tiny.model("llama"), "inductor", bf16=True)
    exact, _ = tiny.run(tiny.model("llama"), **STEPS)
    assert tiny.error(ours[0], exact) < 1.5 * tiny.error(plain[0], exact)
    assert counts == [2] * 4


def test_a_layer_that_cannot_be_compiled_runs_as_it_is(monkeypatch, caplog):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, **__: 1 / 0)
    tiny.assert_same_run(*compiled_run(tiny.model(), "inductor")[:2])
    assert caplog.text.count("LlamaDecoderLayer cannot be compiled") == 1


def test_attention_dropout_keeps_its_mask_when_the_whole_model_is_compiled():
    """The one operation that stands for attention would draw another mask in the backward pass."""
    ours, plain, _ = compiled_run(tiny.model(attention_dropout=0.5), "eager", disable_dropout=False)
    tiny.assert_same_run(ours, plain)
