import copy

import pytest
import tiny
import torch
import twins
import vision

from trl_dpo_ext.models.table import FAMILIES
from trl_dpo_ext.types import distinct_tokens


def common(name):
    policy, processor = vision.model_and_processor(name)
    return (policy, tiny.nudged(policy, 0.005), vision.pairs(name)), {"processing_class": processor}


def images_seen(monkeypatch, model):
    """A list that gets the number of images in each call of the tower, in this model's class."""
    seen, kind = [], type(model.model)
    own = kind.get_image_features

    def counting(self, pixel_values, image_grid_thw=None, **options):
        grids = {} if image_grid_thw is None else {"image_grid_thw": image_grid_thw}
        seen.append(len(pixel_values if image_grid_thw is None else image_grid_thw))
        return own(self, pixel_values, **grids, **options)

    monkeypatch.setattr(kind, "get_image_features", counting)
    return seen


def test_every_type_with_images_is_tested():
    assert set(vision.TYPES) == {name for name, family in FAMILIES.items() if family.images}


@pytest.mark.slow
@pytest.mark.parametrize("name", vision.TYPES)
def test_images_give_trls_update_and_each_goes_through_the_tower_once(monkeypatch, caplog, name):
    models, extra = common(name)
    tiny.assert_matches_trl(*models, trainer=extra, activation_checkpointing=False)
    assert "padded" not in caplog.text
    trainer = tiny.build(*models, trainer=extra, ref_store="off")
    groups = next(iter(trainer.get_train_dataloader()))["pack"].groups
    images, tokens = images_seen(monkeypatch, trainer.model), tiny.count_tokens(trainer.model)
    trainer.train()
    assert images == [3, 3]  # The reference, and the policy.
    assert 0.9 < tokens[-1] / distinct_tokens([each for group in groups for each in group.contents]) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "llava"])
def test_with_lora_and_recomputation_and_in_bf16(monkeypatch, gpu, name):
    models, extra = common(name)
    options = {"trainer": extra | {"peft_config": twins.lora()}, "activation_checkpointing": True}
    tiny.assert_matches_trl(*models, **options)
    ours, _ = tiny.run(*models, bf16=True, trainer=extra)
    half = [copy.deepcopy(model).bfloat16() for model in models[:2]]
    margins = tiny.build(*half, models[2], bf16=True, trainer=extra).score(models[2])["margin"][:]
    monkeypatch.undo()
    widened = tiny.build(*(model.float() for model in half), models[2], prefix_tree=False, trainer=extra)
    assert margins == pytest.approx(widened.score(models[2])["margin"][:], abs=2e-4)
    exact, theirs = (tiny.run(*models, stock=True, bf16=bf16, trainer=extra)[0] for bf16 in (False, True))
    assert 1e-4 < tiny.error(ours, exact) < 2 * tiny.error(theirs, exact)


def test_reference_scores_are_stored_under_the_pixels(monkeypatch):
    (policy, reference, data), extra = common("llava")
    first = tiny.build(policy, reference, data, trainer=extra).score(data)
    images = images_seen(monkeypatch, policy)
    trainer = tiny.build(policy, reference, data, trainer=extra)
    assert trainer.score(data)["ref_chosen_logps"][:] == first["ref_chosen_logps"][:]
    assert images == [1, 3]  # Two rows prove the store, of which one has an image. Then only the policy runs.
    other = vision.pairs("llava", seed=1)
    fresh = tiny.build(policy, reference, data, trainer=extra, prefix_tree=False, ref_store="off").score(other)
    assert trainer.score(other)["ref_chosen_logps"][:] == pytest.approx(fresh["ref_chosen_logps"][:], abs=1e-4)
    assert fresh[0]["ref_chosen_logps"] != pytest.approx(first[0]["ref_chosen_logps"], abs=1e-3)


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_rows_that_fill_max_length_are_dropped_as_text_rows_are(caplog, name):
    (policy, reference, data), extra = common(name)
    options = {"trainer": extra, "max_length": 27, "per_device_eval_batch_size": 1}  # It cuts into row 3's image.
    kept = tiny.build(policy, reference, data, **options).score(data)["row"][:]
    assert {0, 5} <= set(kept) and 3 not in kept and "rows [3] give no score" in caplog.text
    expected = tiny.run(policy, reference, data.select(kept), stock=True, **options)
    tiny.assert_same_run(tiny.run(policy, reference, data, **options), expected)
    with pytest.raises(ValueError, match="`max_length` cuts into an image"):
        tiny.run(policy, reference, data, trainer=extra, max_length=9)


def test_pixels_that_the_tree_does_not_know_stay_as_collated(caplog):
    (policy, reference, data), extra = common("gemma3")
    processor = extra["processing_class"]
    processor.images_kwargs = {
        "do_pan_and_scan": True,
        "pan_and_scan_min_crop_size": 4,
        "pan_and_scan_max_num_crops": 2,
    }
    processor.images_kwargs["pan_and_scan_min_ratio_to_activate"] = 1.2
    with torch.no_grad():
        assert len(processor(images=[data[0]["images"]], text="[")["pixel_values"]) == 3
    tiny.assert_matches_trl(policy, reference, data, trainer=extra)
    assert "padded layout" in caplog.text
