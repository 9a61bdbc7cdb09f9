"""Recipes pick the stages of an analysis. No other code knows the presets."""

from skysieve.errors import InputError
from skysieve.recipes.camels_paper import CamelsPaper, CamelsPaperUnsmoothed
from skysieve.recipes.default import Recipe
from skysieve.recipes.des_paper import DesPaper, DesPaperOnTheSphere

PRESETS: dict[str | None, list[type[Recipe]]] = {
    None: [Recipe],
    "camels-paper": [CamelsPaper],
    "camels-paper-unsmoothed": [CamelsPaperUnsmoothed],
    "des-paper": [DesPaperOnTheSphere, DesPaper],
}


def recipe_for(preset: str | None, geometry: str, own: type[Recipe] | None = None) -> Recipe:
    """The user's `own` recipe, or the first of the preset's that takes the kind of geometry."""
    if own is not None and (preset or not (isinstance(own, type) and issubclass(own, Recipe))):
        raise InputError("`recipe` must be a subclass of skysieve.Recipe, and replaces `preset`.")
    for recipe in [own] if own else PRESETS[preset]:
        if geometry in recipe.geometries:
            return recipe()
    kinds = " or ".join(recipe.geometries)
    raise InputError(f"{preset or recipe.__name__} is for a geometry of the kind {kinds}.")
