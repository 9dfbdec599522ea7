import pytest
import tiny
import vision

from trl_dpo_ext.cli import main
from trl_dpo_ext.data.turns import DataError

DATA = vision.pairs("llava")


def build(data):
    model, processor = tiny.vision_model()
    return tiny.build(model, tiny.nudged(model), data, trainer={"processing_class": processor})


def test_images_are_never_passed_over():
    with pytest.raises(DataError, match="column `images`, which this trainer would pass over"):
        build(DATA.remove_columns("images")).score(DATA)
    with pytest.raises(DataError, match="column `Images`.*lower case"):
        build(DATA.rename_column("images", "Images"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.rename_column("prompt", "question"), r"lacks \['prompt'\]"),
        (DATA.remove_columns("images"), r"lacks \['images'\]"),
        (DATA.add_column("context", ["", "", "A zoo.", "", "", ""]), "Row 2: its `context` is not in its prompt"),
    ],
)
def test_what_the_vision_collator_would_not_read_is_refused(data, message):
    with pytest.raises(DataError, match=message):
        build(DATA).score(data)


def test_an_empty_cell_is_no_image():
    trainer, with_none = build(DATA), DATA.map(lambda row: {"images": row["images"] or None})
    assert with_none[5]["images"] is None
    assert trainer.score(with_none)["margin"][:] == pytest.approx(trainer.score(DATA)["margin"][:], abs=1e-5)


def test_check_claims_nothing_of_their_lengths(capsys):
    DATA.to_parquet("rows.parquet")
    vision.twins.AutoConfig.for_model("gemma4").save_pretrained("model")
    main(["check", "--model", "model", "--data", "rows.parquet"])
    output = capsys.readouterr().out
    assert "lengths are not checked" in output and "padded, because the data has images" in output
