"""The cook's actions. Allergies are enforced here, in code, whatever the model says."""

from cookbook import RECIPES, Allergen, clashes

from steadycrew import tool_context


def _allergies() -> list[str]:
    return tool_context().slots.get("allergies", [])


def _keep(allergies: set[str]) -> dict:
    tool_context().slots.set("allergies", sorted(allergies), tier="long_term", priority=100)
    return {"allergies": sorted(allergies)}


def add_allergy(allergen: Allergen) -> dict:
    """Record an allergy, for this and every later conversation."""
    return _keep({*_allergies(), allergen})


def remove_allergy(allergen: Allergen) -> dict:
    """Take an allergy off the record."""
    return _keep(set(_allergies()) - {allergen})


def find_recipes(max_minutes: int = 60) -> str:
    """List the recipes that the household can eat."""
    found = [
        name
        for name, recipe in RECIPES.items()
        if recipe.minutes <= max_minutes and not clashes(name, _allergies())
    ]
    return ", ".join(found) or "none"


def plan_meal(recipe: str, people: int) -> str:
    """Put a recipe on this session's plan, in place of any earlier entry for it."""
    if recipe not in RECIPES or people < 1:
        raise ValueError(f"give at least one person, and one of: {', '.join(RECIPES)}")
    if found := clashes(recipe, _allergies()):
        raise ValueError(f"{recipe} contains {' and '.join(found)}")
    slots = tool_context().slots
    # A slot for each meal, so that meals which are planned side by side don't overwrite each other.
    slots.set(f"meal.{recipe}", people, tier="session")
    return f"Planned {recipe} for {people}."
