"""Draws the README's picture from a finished demo: python docs/demo_picture.py runs/demo"""

import sys
from pathlib import Path

import numpy as np

import skysieve
from skysieve.report.contours import draw_contours
from skysieve.report.observation_figures import draw_map, draw_p_values
from skysieve.report.style import BLUE, GREY, RED, house_style, panels, rung_title

analysis = skysieve.load(sys.argv[1])
sky = analysis.examine(analysis.path / "inputs" / "baryons.npy")
trusted, own = np.searchsorted(analysis.scales, sky.verdict.trusted_scale[0]), sky.marginalised
posteriors = [
    (own.samples_without, GREY, f"{rung_title(own.cut_without[0], sky.unit)}: safe"),
    (sky.samples[trusted], RED, f"{rung_title(analysis.scales[trusted], sky.unit)}: passes"),
    (sky.quoted, BLUE, "baryons marginalised"),
]

with house_style():
    figure, (field, verdict, posterior) = panels(3, 3, 3.4, 3.1)
    draw_map(field, sky.pictures[-1][0])
    field.set_title("a sky with unmodelled baryons")
    draw_p_values(verdict, sky.verdict, sky.unit)
    verdict.set_title("the verdict at each scale")
    for samples, colour, label in posteriors:
        draw_contours(posterior, *samples.T[:2], colour, filled=colour == BLUE)
        posterior.plot([], [], color=colour, label=label)
    posterior.plot(0.3, 0.8, "k+", label="truth")
    posterior.set(title="the posterior", xlabel=sky.names[0], ylabel=sky.names[1])
    posterior.set_ylim(bottom=0.58)
    posterior.legend(fontsize=8, loc="lower right")
    figure.savefig(Path(__file__).with_name("demo.png"), dpi=110)
