"""Liger's real kernels on the tree, in Triton's interpreter where there is no GPU."""

import copy
import importlib
import sys

import numpy as np
import pytest
import tiny
import triton.language as tl
from triton.runtime import interpreter

pytestmark = pytest.mark.slow
FAMILIES = ["llama", "qwen3", "gemma3_text"]


@pytest.fixture(autouse=True)
def liger(monkeypatch):
    """Liger patches the modules of transformers for good, so they are put back here."""
    if tiny.DEVICE == "cpu":  # The interpreter has no libdevice.
        monkeypatch.setattr(importlib.import_module("liger_kernel.ops.rms_norm"), "rsqrt", lambda x: tl.rsqrt(x))
        monkeypatch.setattr(
            importlib.import_module("liger_kernel.ops.geglu"), "tanh", lambda x: 2 * tl.sigmoid(2 * x) - 1
        )
        convert = interpreter._implicit_cvt

        def with_floats(argument):
            """A compiled kernel gets a float as a tensor."""
            if not isinstance(argument, float):
                return convert(argument)
            return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

        monkeypatch.setattr(interpreter, "_implicit_cvt", with_floats)
    modules = [sys.modules[type(tiny.model(family)).__module__] for family in FAMILIES]
    before = [dict(vars(module)) for module in modules]
    yield
    for module, names in zip(modules, before, strict=True):
        vars(module).update(names)


@pytest.mark.parametrize("family", FAMILIES)
def test_liger_gives_the_same_update_and_the_same_scores(family):
    policy = tiny.model(family, num_hidden_layers=1, layer_types=None)
    common = policy, tiny.nudged(policy), tiny.pairs(1)
    plain, fused = (tiny.build(*map(copy.deepcopy, common), use_liger_kernel=on) for on in (False, True))
    before, results = tiny.weights(policy), []
    for trainer in (plain, fused):
        trainer.train()
        results.append((tiny.weights(trainer.model) - before, trainer.score(common[2])["chosen_logps"][:]))
    assert "Liger" in str(fused.model) and "Liger" not in str(plain.model)
    assert tiny.error(results[1][0], results[0][0]) < 1e-4
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-4)


def test_a_half_precision_model_is_still_scored_in_fp32(cpu_bf16):
    """In fp16, since the interpreter cannot compute in bf16."""
    trainer = tiny.build(tiny.model(num_hidden_layers=1).half(), data=tiny.pairs(1), use_liger_kernel=True)
    exact = tiny.row_logps(copy.deepcopy(trainer.model).float(), tiny.rows(1)[0])
    trainer.args.learning_rate = 0.0
    trainer.train()
    assert trainer.score(tiny.pairs(1))[0]["chosen_logps"] == pytest.approx(exact[0], abs=5e-4)
