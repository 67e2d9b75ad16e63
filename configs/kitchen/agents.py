"""The shopping list is arithmetic, so it needs no model."""

import math
from collections import Counter

from cookbook import RECIPES, clashes

from steadycrew import OrchestratorState


def shopping_list(state: OrchestratorState) -> str:
    slots = state["context_slots"]
    meals = {key.removeprefix("meal."): slots[key] for key in slots if key.startswith("meal.")}
    needed, notes = Counter(), []
    for recipe, people in meals.items():
        # An allergy may have been recorded after the meal was planned.
        if found := clashes(recipe, slots.get("allergies", [])):
            notes.append(f"Left out: {recipe}, which contains {' and '.join(found)}.")
        else:
            needed.update({item: amount * people for item, amount in RECIPES[recipe].for_one.items()})
    lines = [f"- {item}: {math.ceil(amount)}" for item, amount in sorted(needed.items())]
    return "\n".join([*lines, *notes]) or "No meal is planned yet."
