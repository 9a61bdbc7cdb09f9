"""Geometries: what a scale cut is, and which symmetries a field has."""

from skysieve.geometry.base import Geometry
from skysieve.geometry.box import Box
from skysieve.geometry.cuts import Cuts, Scale
from skysieve.geometry.vector import Vector

__all__ = ["Box", "Cuts", "Geometry", "Scale", "Vector"]
