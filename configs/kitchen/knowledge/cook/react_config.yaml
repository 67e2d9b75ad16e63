max_passes: 6
actions:
  find_recipes:
    description: List the recipes that are free of the household's allergens.
    parameters: {max_minutes: The most time that the user has for cooking}
  plan_meal:
    description: Put a recipe on the plan, for the shopping list.
    parameters: {recipe: A name from find_recipes, people: How many will eat}
    required: [recipe, people]
slots:
  allergens:
    description: Where allergens hide
    modules: [../global/allergens.md]
  substitutes:
    description: What to use in place of an ingredient
    modules: [slots/substitutes.md]
    dependencies: [allergens]
    triggers: [instead of, replace]
  leftovers:
    description: How long cooked food keeps
    modules: [slots/leftovers.md]
    triggers: [keep, freeze, reheat]
