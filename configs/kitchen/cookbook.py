"""The recipes, and which of them a household can eat."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from steadycrew.core.text_files import read_text

Allergen = Literal["eggs", "fish", "gluten", "milk", "nuts", "peanuts", "sesame", "shellfish", "soy"]


class Recipe(BaseModel):
    minutes: int
    # An allergen that was spelt some other way would match nobody's allergy, so it stops the crew loading.
    allergens: list[Allergen]
    for_one: dict[str, float]


RECIPES = TypeAdapter(dict[str, Recipe]).validate_json(
    read_text(Path(__file__).with_name("recipes.json"), 10_000_000)
)


def clashes(recipe: str, allergies: list[str]) -> list[str]:
    return sorted(set(RECIPES[recipe].allergens) & set(allergies))
