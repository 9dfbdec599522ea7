import pytest
import tiny
import torch

from trl_dpo_ext.engine.rounding import Dice, dither, round_into

DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_tenth_of_a_gap_rounds_up_a_tenth_of_the_time(dtype, sign):
    gap, half = torch.finfo(dtype).eps, torch.empty(500, 500, dtype=dtype, device=tiny.DEVICE)
    round_into(half, torch.full_like(half, sign * (1 + gap / 10), dtype=torch.float32), Dice(0))
    assert half.abs().unique().tolist() == [1, 1 + gap]
    assert (half.abs() > 1).float().mean().item() == pytest.approx(0.1, abs=0.003)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (7,), (300, 300), (3, 5, 7)])
def test_values_that_the_dtype_holds_stay_as_they_are(dtype, shape):
    torch.manual_seed(0)
    for scale in (0.0, -0.0, 1e-7, 1.0, 1000.0):
        half = (scale * torch.randn(shape, device=tiny.DEVICE)).to(dtype)
        rounded = torch.empty_like(half)
        round_into(rounded, half.float(), Dice(1))
        assert torch.equal(rounded, half)
        assert torch.equal((half + dither(half, Dice(1))).to(dtype), half)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dithered_masters_show_a_small_move_on_average(dtype):
    half, move = torch.full((500, 500), 1.5, dtype=dtype, device=tiny.DEVICE), torch.finfo(dtype).eps / 20
    seen = (half + dither(half, Dice(0)) + move).to(dtype)
    assert (seen.double() - 1.5).mean().item() == pytest.approx(move, rel=0.05)
