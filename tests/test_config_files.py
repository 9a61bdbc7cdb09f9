"""The configuration, as editors and Windows save it."""

import pytest

from skysieve import InputError
from skysieve.config.reading import read_config
from skysieve.simulations.sources import resolve

CLEAN = """
[simulations]
kind = "arrays"
fields = "maps.npy"
parameters = "params.txt"
[geometry]
kind = "box"
side_mpc_h = 25.5
[priors]
a = { uniform = [0.1, 0.5] }
[compression]
network = false
"""


@pytest.fixture
def read(tmp_path):
    def call(text):
        (tmp_path / "a.toml").write_bytes(text.encode())
        return read_config(tmp_path / "a.toml")

    return call


@pytest.mark.parametrize("end", ["\r\n", "\r", "  # Größe\n\n"])
def test_a_byte_order_mark_and_any_line_ends(read, end):
    found = read("\ufeff" + CLEAN.replace("\n", end))
    assert found == read(CLEAN) and found.geometry.side_mpc_h == 25.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"maps.npy"', r'"C:\Users\maps.npy"', "path with /"),
        ('"maps.npy"', "\u201cmaps.npy\u201d", "straight quotes"),
        ("side_mpc_h =", "side_mpc_h\xa0=", "no-break"),
        ("25.5", "25,5", "side_mpc_h = 25,5\nUse a decimal point"),
        ("25.5", '"25.5"', "Leave out the quotes"),
        ("false\n", "False", "lower case"),
        ("[0.1, 0.5]", "[0,1, 0,5]", "at most 2 items"),
    ],
)
def test_a_slip_is_named_with_its_remedy(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN.replace(old, new))


def test_a_windows_path_that_toml_takes_for_an_escape(read, tmp_path):
    config = read(CLEAN.replace("maps.npy", r"data\test.npy"))
    with pytest.raises(InputError, match="Write it with /"):
        resolve(tmp_path, config.simulations.fields)
