"""What subclasses written for TRL rely on."""

import tiny
import torch
from datasets import Dataset

from trl_dpo_ext import DPOTrainer


def test_a_subclass_prepares_rows_with_another_tokenizer():
    other = tiny.tokenizer()
    other.eos_token = "<s>"

    class Own(DPOTrainer):
        def _prepare_dataset(self, dataset, processing_class, args, dataset_name):
            return super()._prepare_dataset(dataset, other, args, dataset_name)

    assert tiny.build(cls=Own).train_dataset[0]["chosen_ids"][-1] == other.eos_token_id == 1


def test_a_subclass_builds_its_own_loader_of_ranked_rows():
    class Own(DPOTrainer):
        def get_train_dataloader(self):
            return self._get_dataloader(self.train_dataset, "Training", 8, is_training=True)

    rows = Dataset.from_list([{"prompt": "Q", "completions": ["a", "bb", "c"], "scores": [3, 2, 1]}])
    tiny.assert_same_run(tiny.run(data=rows, cls=Own), tiny.run(data=rows))


def test_compute_loss_gets_trainers_keyword_and_its_context_ends_before_the_backward_pass():
    seen = []

    class Own(DPOTrainer):
        def compute_loss_context_manager(self):
            return torch.autocast(tiny.DEVICE, torch.bfloat16)

        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, num_items_in_batch=options["num_items_in_batch"])
            loss.register_hook(lambda _: seen.append(torch.is_autocast_enabled(tiny.DEVICE)))
            return loss

    tiny.run(cls=Own)
    assert seen == [False]


def test_a_loss_that_is_chosen_later_keeps_its_micro_batches():
    policy, options = tiny.model(), {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    expected, _ = tiny.run(policy, tiny.nudged(policy), loss_type="aot", stock=True, **options)
    trainer, before = tiny.build(policy, tiny.nudged(policy), **options), tiny.weights(policy)
    trainer.loss_types = ["aot"]
    trainer.train()
    assert tiny.error(tiny.weights(policy) - before, expected) < 1e-4
