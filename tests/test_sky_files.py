"""HEALPix maps, from their files to their first cut."""

import pickle
import tracemalloc

import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits

from skysieve import InputError
from skysieve.geometry.beams import SmoothedSphere
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.sphere import FWHM, Sphere
from skysieve.io.healpix import read_sparse
from skysieve.io.skies import Layout, open_skies

SKY = Pixels(4, np.arange(192))


def test_pandas_name_for_a_column_is_not_taken_for_pixel_0(tmp_path):
    (path := tmp_path / "pixels.csv").write_text("0\n40\n41\n")
    with pytest.raises(InputError, match="column's name"):
        read_sparse(path, "nested", 4)
    for pixels in ([0, 1, 40], [40, 41, 0]):
        np.savetxt(path, pixels, "%d")
        assert read_sparse(path, "nested", 4).pixels.tolist() == sorted(pixels)


def opened(source, pixels=SKY, ordering=None):
    layout = Layout(1, ordering, ordering, [], "", [0.0, 0.0])
    return layout.fields(*open_skies(source), pixels)


def write_ensemble(path, x):
    header = fits.Header({"ORDERING": "NESTED"})
    tables = [fits.BinTableHDU(np.rec.fromarrays([row], names="kappa"), header) for row in x]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path)


@pytest.mark.parametrize(("name", "dtype"), [("a.fits", "f4"), ("a.fits.gz", "u2")])
def test_an_ensemble_is_opened_once_and_again_by_a_worker(tmp_path, rng, monkeypatch, name, dtype):
    write_ensemble(tmp_path / name, x := rng.integers(60000, size=(20, 192)).astype(dtype))
    stored, files, plain = open_skies(tmp_path / name)[0], [], fits.open
    monkeypatch.setattr(fits, "open", lambda file: files.append(file) or plain(file))
    for row in (19, 3, 7):
        np.testing.assert_array_equal(stored.table(row).column("kappa"), x[row])
    assert len(files) == 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stored)).table(5).column("kappa"), x[5])


@pytest.mark.parametrize(("name", "dtype"), [("a.fits", "f4"), ("a.fits.gz", "u2")])
def test_an_ensemble_is_never_loaded_whole(tmp_path, name, dtype):
    write_ensemble(tmp_path / name, x := np.ones((24, 12 * 128**2), dtype))
    tracemalloc.start()
    fields = opened(tmp_path / name, Pixels(128, np.arange(100)))
    assert all(fields.read(np.array([row])).all() for row in range(len(x)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


def test_an_ensemble_that_is_cut_short_is_named(tmp_path, rng):
    write_ensemble(path := tmp_path / "a.fits", rng.random((3, 192)))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match="cut short"):
        opened(path).verify()


@pytest.mark.parametrize("dtype", [">f4", ">f8", "<f4"])
def test_a_map_and_mask_in_any_byte_order_and_stride_give_one_cut(tmp_path, dtype):
    x, _, z = np.float32(hp.pix2vec(4, np.arange(192)))
    np.save(tmp_path / "mask.npy", (z > -0.4).astype(dtype))
    pixels = Pixels(4, read_sparse(tmp_path / "mask.npy", "ring").pixels)
    awkward = np.where(z > -0.4, x, hp.UNSEEN)[::-1].astype(dtype)[::-1]
    awkward.flags.writeable = False
    field = opened(awkward, pixels, "ring").read(np.array([0]))
    plain = x[hp.nest2ring(4, pixels.pixels)].astype(float)[None, None]
    ours, expected = (
        Sphere(pixels).cut(torch.from_numpy(a), torch.tensor([[8.0]])) for a in (field, plain)
    )
    assert expected.std() > 0.1 and torch.equal(ours, expected)


@pytest.mark.parametrize("nside", [16, 64])
def test_the_presets_beam_does_not_pull_a_caps_edge_towards_zero(nside):
    cap = Pixels(nside, np.sort(hp.query_disc(nside, [0, 0.6, 0.8], 0.5, nest=True)))
    sphere = SmoothedSphere(cap, [np.radians(7) / FWHM], [0.0])
    np.testing.assert_allclose(sphere.smoothed(torch.ones((1, 1, len(cap)))), 1, rtol=1e-6)
