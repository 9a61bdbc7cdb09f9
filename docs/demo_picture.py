"""Draws the README's picture from a finished demo: python docs/demo_picture.py runs/demo"""

import sys
from pathlib import Path

import numpy as np

import skysieve
from skysieve.report.contours import draw_contours
from skysieve.report.observation_figures import draw_map, draw_p_values
from skysieve.report.style import BLUE, ORANGE, RED, house_style, panels, rung_title

analysis = skysieve.load(sys.argv[1])
sky = analysis.examine(analysis.path / "inputs" / "baryons.npy")
robust, trusted = np.searchsorted(analysis.scales, [sky.cut[0, 0], sky.verdict.trusted_scale[0]])

with house_style():
    figure, (field, verdict, posterior) = panels(3, 3, 3.4, 3.1)
    draw_map(field, sky.pictures[-1][0])
    field.set_title("a sky with unmodelled baryons")
    draw_p_values(verdict, sky.verdict, sky.unit)
    verdict.set_title("the verdict at each scale")
    for j, colour, why in [
        (robust, BLUE, "robust"),
        (trusted, ORANGE, "passes"),
        (-1, RED, "fails"),
    ]:
        draw_contours(posterior, *sky.samples[j].T[:2], colour, filled=j == robust)
        label = f"{rung_title(analysis.scales[j], sky.unit)}: {why}"
        posterior.plot([], [], color=colour, label=label)
    posterior.plot(0.3, 0.8, "k+", label="truth")
    posterior.set(title="the posterior", xlabel=sky.names[0], ylabel=sky.names[1])
    posterior.legend(fontsize=8)
    figure.savefig(Path(__file__).with_name("demo.png"), dpi=110)
