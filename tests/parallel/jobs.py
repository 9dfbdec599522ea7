"""What each rank runs."""

import math
import os
import signal
import time
from dataclasses import replace

import tiny
import torch
import transformers
import twins
import vision
from ranks import zero

from trl_dpo_ext import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SampleAnswersCallback
from trl_dpo_ext.engine import kernels
from trl_dpo_ext.parallel.shards import gathered_state_dict, is_partitioned, local_part
from trl_dpo_ext.trainers import updates

# With nine rows the last batch of each epoch is short, and one rank has nothing in it.
STEPS = {"max_steps": 4, "learning_rate": 0.2, "per_device_eval_batch_size": 2}
TRAIN, HELD_OUT = 9, 7
SMALL_STEPS = {"optim": "adamw_torch", "learning_rate": 1e-5, "max_steps": 9}


def build(
    stage, size=2, accumulation=1, adapter=None, model="model", cls=DPOTrainer, deepspeed=None, data=None, **changes
):
    """Steps of four pairs, however they are split. With `size` 1 and no stage, a plain single process."""
    launch = zero(stage, **deepspeed or {}) if size > 1 or stage else {"use_cpu": True}
    split = {"per_device_train_batch_size": 4 // size // accumulation, "gradient_accumulation_steps": accumulation}
    args = DPOConfig(**tiny.settings(**STEPS | split | launch | changes))
    policy = transformers.AutoModelForCausalLM.from_pretrained(model)
    if adapter:
        import peft

        policy = peft.PeftModel.from_pretrained(policy, adapter, is_trainable=True)
    data = {"train_dataset": data or tiny.pairs(TRAIN), "eval_dataset": tiny.pairs(HELD_OUT, 1)}
    return cls(policy, args=args, processing_class=tiny.tokenizer(), **data)


def trained_weights(trainer):
    names = [name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad]
    state = gathered_state_dict(trainer.model, keep=True)
    return torch.cat([state[name].flatten().float() for name in names])


def figures(log):
    return {name: value for name, value in log.items() if not name.endswith(("runtime", "second", "flos", "grad_norm"))}


def held(model):
    return sum(local_part(p).numel() + is_partitioned(p) * p.data.numel() for p in model.parameters())


def outcome(trainer):
    return {"weights": trained_weights(trainer), "logs": [figures(log) for log in trainer.state.log_history]}


def whole_life(options):
    """Evaluate, train with checkpoints, load the best model, score and save."""
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trainer = build(
        **every, load_best_model_at_end=True, metric_for_best_model="bt/nll", greater_is_better=None, **options
    )
    result = {"reference": trainer.ref_model and held(trainer.ref_model), "first": figures(trainer.evaluate())}
    trainer.train()
    engine = trainer.model_wrapped
    result |= outcome(trainer) | {"engine": type(engine).__name__, "policy": held(trainer.model)}
    result["reference_after"] = None if options.get("adapter") else held(trainer._reference.source.module)
    if options["stage"]:
        groups = engine.optimizer.optimizer.param_groups
        flat = (
            engine.optimizer.fp32_partitioned_groups_flat if options["stage"] == 3 else [g["params"][0] for g in groups]
        )
        result |= {"stage": engine.zero_optimization_stage(), "optimized": sum(p.numel() for p in flat)}
    result["margins"] = trainer.score(tiny.pairs(5, 2))["margin"][:] + trainer.score(tiny.pairs(1, 3))["margin"][:]
    trainer.save_model(f"final-{options.get('size', 2)}")
    return result


def train(options, resume=None):
    trainer = build(**options)
    trainer.train(resume)
    return outcome(trainer)


def streamed(options, files):
    """An epoch of nine rows in one step, twice. From several files, accelerate gives each rank files of its own."""
    stream = tiny.pairs(TRAIN).to_iterable_dataset(files)
    trainer = build(data=stream, per_device_train_batch_size=2, gradient_accumulation_steps=5, max_steps=2, **options)
    trainer.train()
    return outcome(trainer)


def with_images(options, files):
    args = DPOConfig(**tiny.settings(**STEPS | options))
    policy = transformers.AutoModelForImageTextToText.from_pretrained("vision")
    data = tiny.vision_pairs((1,) * TRAIN)
    trainer = DPOTrainer(policy, args=args, train_dataset=data.to_iterable_dataset(files) if files else data)
    trainer.train()
    return outcome(trainer)


def of_a_kind(name, options):
    """Packs so small that ranks differ in their number, and some have no image."""
    args = DPOConfig(
        **tiny.settings(**STEPS | {"max_steps": 1, "learning_rate": 1.0, "max_pack_tokens": 250} | options)
    )
    auto = transformers.AutoModelForImageTextToText if name in twins.MULTIMODAL else transformers.AutoModelForCausalLM
    with_images = name in vision.TYPES
    processor, data = (
        (torch.load("processor", weights_only=False), vision.pairs(name))
        if with_images
        else (tiny.tokenizer(), twins.long_pairs())
    )
    trainer = DPOTrainer(auto.from_pretrained(name), args=args, train_dataset=data, processing_class=processor)
    before = trained_weights(trainer)
    trainer.train()
    assert trainer._scorer.tree
    return trained_weights(trainer) - before


class Dies(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3 and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def killed(options):
    trainer = build(**options)
    trainer.add_callback(Dies())
    trainer.train()


def killed_while_saving(options):
    """The second rank dies before its last file of the second checkpoint, which the first rank finishes."""
    trainer = build(**options)
    save = trainer._save_rng_state

    def dying(folder):
        if trainer.state.global_step == 4 and trainer.args.process_index == 1:
            while not os.path.exists(f"{folder}/trainer_state.json"):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        save(folder)

    trainer._save_rng_state = dying
    trainer.train()


def in_bf16(options, masters=True):
    """Steps that are far too small for bf16 to hold."""
    updates.masters_fit = lambda _: masters
    kernels.cpu_has_bf16 = lambda: True
    trainer = build(**SMALL_STEPS | options)
    first = trainer.evaluate()
    trainer.train()
    margin = trainer.evaluate(tiny.pairs(TRAIN))["eval_rewards/margins"]
    return {"tie_rate": first["eval_bt/tie_rate"], "margin": margin, "weights": trained_weights(trainer)}


def uneven(options):
    """Ranks differ in their number of packs, and only the first finds scores on its disk."""
    from trl_dpo_ext.trainers.planner import Planner

    measured = Planner.budget
    Planner.budget = lambda *args: replace(measured(*args), target=60, limit=60, capacities=(35, 45))
    trainer = build(**options)
    if trainer.args.process_index == 1:
        trainer._reference.store._find = lambda key: None
    trainer.train()
    return outcome(trainer)


def two_models_in_turn(stage):
    losses = []
    for name in ("model", "other"):
        trainer = build(stage, model=name, precompute_ref_log_probs=True, max_steps=1)
        trainer.train()
        losses.append(trainer.state.log_history[0]["loss"])
    return losses, trainer.train_dataset["ref_chosen_logps"][:]


def poisoned(stage):
    class Poisoned(DPOTrainer):
        def dpo_loss(self, policy, reference):
            return super().dpo_loss(policy, reference) * (math.nan if self.args.process_index else 1)

    trainer = build(stage, cls=Poisoned)
    before = trained_weights(trainer)
    try:
        trainer.train()
    except FloatingPointError as error:
        return str(error), torch.equal(before, trained_weights(trainer))
    return None


def sampled(options):
    trainer = build(eval_strategy="steps", eval_steps=2, **options)
    callback = SampleAnswersCallback(trainer, ["Q0: a", "Q1: bcd", "e"], max_new_tokens=4)
    trainer.add_callback(callback)
    trainer.evaluate()
    trainer.train()
    return [(row["answer"], row["kl"]) for row in callback.history]


def evaluated_by_a_subclass(options):
    class Reads(DPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs | {"input_ids": inputs["input_ids"].clamp(max=70)}, **kwargs)

    return figures(build(cls=Reads, **options).evaluate(tiny.pairs(5)))


def unconnected():
    import trl

    DPOTrainer(tiny.model(), args=trl.DPOConfig(**tiny.settings(use_cpu=False)), processing_class=tiny.tokenizer())


def overrule_fsdp():
    """Accelerate turns FSDP into DDP on a CPU, so its choice is overruled here. The sharding itself is PyTorch's."""
    import accelerate

    initialise = accelerate.state.AcceleratorState.__init__

    def as_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    accelerate.state.AcceleratorState.__init__ = as_fsdp


def fsdp2_in_bf16(options):
    overrule_fsdp()
    return in_bf16(options | {"stage": None, "fsdp": True, "fsdp_config": {"version": 2}})


def fsdp2(options):
    overrule_fsdp()
    trainer = build(None, fsdp=True, fsdp_config={"version": 2}, eval_strategy="steps", eval_steps=2, **options)
    trainer.train()
    return outcome(trainer) | {
        "policy": held(trainer.model),
        "reference": trainer.ref_model and held(trainer.ref_model),
    }


def reward_model(stage, size=2, adapter=False):

    launch = zero(stage) if size > 1 else {"use_cpu": True}
    data = tiny.pairs(TRAIN).add_column("margin", [row / 9 for row in range(TRAIN)])
    options = STEPS | launch | {"per_device_train_batch_size": 4 // size, "center_rewards_coefficient": 0.01}
    args = RewardConfig(**tiny.settings(**options, eval_strategy="steps", eval_steps=2))
    model = "reward-adapter" if adapter else "reward"
    trainer = RewardTrainer(model, args, train_dataset=data, eval_dataset=tiny.pairs(HELD_OUT, 1))
    trainer.evaluate()
    trainer.train()
    trainer.save_model(f"final-{size}")
    return outcome(trainer) | {"policy": held(trainer.model), "margins": trainer.score(tiny.pairs(5, 2))["margin"][:]}
