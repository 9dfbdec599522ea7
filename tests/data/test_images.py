import pytest
import tiny
import torch

from trl_dpo_ext.data.collate import pack_from_tensors
from trl_dpo_ext.data.images import has_one_image_a_line, part_of
from trl_dpo_ext.models.table import FAMILIES, Family


@pytest.mark.parametrize(("image_counts", "sorted_by_length"), [((1,) * 8, True), ((2, 0) + (1,) * 6, False)])
def test_padded_images_match_trl(monkeypatch, image_counts, sorted_by_length, caplog):
    (policy, processor), data = tiny.vision_model(), tiny.vision_pairs(image_counts)
    options = {"trainer": {"processing_class": processor}, "max_steps": 2, "learning_rate": 0.1}
    monkeypatch.setitem(FAMILIES, "llava", Family())  # As any model whose images are not on the tree.
    tiny.assert_matches_trl(policy, tiny.nudged(policy), data, **options)
    assert "the data has images" in caplog.text

    trainer = tiny.build(policy, None, data, max_pack_tokens=1200, pad_to_multiple_of=2, **options)
    batch = trainer.data_collator(list(data))
    with torch.no_grad():
        expected = trainer.concatenated_forward(policy, batch).chosen_logps.tolist()
    seen = tiny.count_tokens(policy)
    table = trainer.score(data)
    assert table["row"] == list(range(8))
    assert table["chosen_logps"] == pytest.approx(expected, abs=1e-4)
    assert (sum(seen) < 1.2 * batch["attention_mask"].sum()) == sorted_by_length


def test_patches_that_lie_end_to_end_stay_with_their_line():
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 0]])
    batch = {
        "input_ids": torch.arange(16).view(4, 4),
        "attention_mask": mask,
        "completion_mask": mask * (torch.arange(4) > 0),
        "image_grid_thw": torch.tensor([[1, 1, 3], [1, 2, 1]] * 2),
        "pixel_values": torch.arange(10)[:, None],
    }
    rows = [{"images": ["one"]}] * 2
    assert has_one_image_a_line(rows, batch)
    assert not has_one_image_a_line(rows, batch | {"aspect_ratio_ids": torch.zeros(4)})
    assert not has_one_image_a_line(rows, {key: batch[key] for key in batch if key != "image_grid_thw"})
    pack = pack_from_tensors(batch)
    part = part_of(pack, pack.groups[1:], multiple=1).tensors
    assert part["input_ids"].tolist() == [[4, 5, 6], [12, 13, 14]]
    assert part["pixel_values"].flatten().tolist() == [3, 4, 8, 9]
    assert part["image_grid_thw"].tolist() == [[1, 2, 1]] * 2
