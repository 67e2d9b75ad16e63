"""The recipes, and which of them a household can eat."""

import json
from pathlib import Path
from typing import Literal

Allergen = Literal["eggs", "fish", "gluten", "milk", "nuts", "peanuts", "sesame", "shellfish", "soy"]

RECIPES = json.loads(Path(__file__).with_name("recipes.json").read_text())


def clashes(recipe: str, allergies: list[str]) -> list[str]:
    return sorted(set(RECIPES[recipe]["allergens"]) & set(allergies))
