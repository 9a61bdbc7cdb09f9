"""Geometries: what a scale cut is, and which symmetries a field has."""

from skysieve.geometry.base import Geometry
from skysieve.geometry.beams import SmoothedSphere
from skysieve.geometry.box import Box, SmoothedBox
from skysieve.geometry.cuts import Cuts, Scale
from skysieve.geometry.flat import Flat
from skysieve.geometry.grid import Grid
from skysieve.geometry.patch import Patch
from skysieve.geometry.sphere import Sphere
from skysieve.geometry.vector import Vector

__all__ = [
    "Box",
    "Cuts",
    "Flat",
    "Geometry",
    "Grid",
    "Patch",
    "Scale",
    "SmoothedBox",
    "SmoothedSphere",
    "Sphere",
    "Vector",
]
