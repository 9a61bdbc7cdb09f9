import numpy as np
import pytest
import torch
from toys import wavenumbers

from skysieve import InputError
from skysieve.geometry import Box, Cuts, Vector


def cut(box, x, k):
    return box.cut(torch.tensor(x)[None, None], torch.tensor([[k]], dtype=torch.float64))[
        0, 0
    ].numpy()


@pytest.mark.parametrize("pixels", [16, 33, 64])
def test_kernel_is_non_negative_normalised_and_band_limited(pixels, rng):
    box, spike = Box(pixels, 2 * np.pi), np.zeros((pixels, pixels))
    spike[0, 0] = 1
    for k in [*box.scale_range, *rng.uniform(*box.scale_range, 10)]:
        kernel = cut(box, spike, k)
        assert kernel.min() > -1e-15
        assert kernel.sum() == pytest.approx(1)
        assert np.abs(np.fft.fft2(kernel))[wavenumbers(pixels) >= k].max() < 1e-14


def test_kernel_is_near_the_gaussian_that_the_report_quotes():
    box = Box(128, 25.0)
    window = box.grid.window(torch.tensor(10.0, dtype=torch.float64))
    assert (window - torch.exp(-((box.grid.q / 3.05) ** 2) / 2)).abs().max() < 0.025


def test_a_real_map_stays_positive(shared):
    level = np.load(shared / "camels/camels_maps_recovered/paper_fig2_CV_map150.npz")["Mtot_SIMBA"]
    density = 10 ** (10 + 5 * level.astype(float) / 256)
    assert min(cut(Box(256, 25.0), density, k).min() for k in (2.0, 8.0, 30.0)) > 0


def test_augmentation_reaches_all_symmetries_and_moves_channels_together(rng):
    x = torch.zeros(400, 2, 8, 8)
    x[:, :, 0, 0], x[:, :, 0, 1], x[:, :, 2, 0] = 3, 2, 1
    moved = Box(8, 1.0).augment(x, rng)
    assert torch.equal(moved[:, 0], moved[:, 1])
    places = np.array([[np.argwhere(f[0] == v)[0] for v in (3, 2, 1)] for f in moved.numpy()])
    assert len(np.unique((places[:, 1:] - places[:, :1]) % 8, axis=0)) == 8
    assert len(np.unique(places[:, 0], axis=0)) > 55


@pytest.mark.parametrize("pixels", [8, 9, 64, 100, 256, 1024])
@pytest.mark.parametrize("side", [0.3, np.pi, 25.0, 3000.0])
def test_default_ladder_is_in_range(pixels, side):
    ladder = Cuts(Box(pixels, side), 1).ladder
    assert len(ladder) >= 2
    assert ladder[-1] == np.inf


def test_vector_cut_keeps_entries_up_to_the_scale():
    vector = Vector(4, [3.0, 1.0, 2.0, 4.0])
    out = vector.cut(torch.ones(1, 1, 4), torch.tensor([[2.0]]))
    assert out.flatten().tolist() == [0, 1, 1, 0]


def test_vector_rungs_each_add_entries(rng):
    vector = Vector(14, np.geomspace(1.137, 1492.3, 14))
    assert [(vector.scales <= k).sum() for k in Cuts(vector, 1).ladder] == [3, 6, 9, 12, 14]
    assert Cuts(Vector(3), 1).ladder.tolist() == [np.inf]


def test_cuts_are_parsed_by_probe_name():
    cuts = Cuts(Box(32, 2 * np.pi), 3, {"lensing": [0, 2], "clustering": [1]})
    assert cuts.parse({"clustering": "off", "lensing": 5}).tolist() == [5, 0]
    assert cuts.parse(np.float32(4)).tolist() == [4, 4]
    assert cuts.parse("inf").tolist() == [np.inf, np.inf]
    for scale, message in [
        (1.0, "out of range"),
        (17, "out of range"),
        (np.nan, "out of range"),
        (True, "must be a number"),
        ({"lensing": 5}, "leaves out probe 'clustering'"),
        ({"lensng": 5, "clustering": 5}, "Did you mean 'lensing'"),
        ({"lensing": "off", "clustering": "off"}, "Every probe is off"),
    ]:
        with pytest.raises(InputError, match=message):
            cuts.parse(scale)


def test_training_cuts_cover_the_range_and_never_drop_everything(rng):
    drawn = Cuts(Box(32, 2 * np.pi), 2, {"a": [0], "b": [1]}).draw(4000, rng)
    assert drawn.any(1).all()
    assert (drawn == 0).any()
    assert 0.25 < np.isinf(drawn).mean() < 0.5
    assert np.histogram(drawn, np.geomspace(2, 16, 12))[0].min() > 100
