description: Plans a household's meals around its allergies, and writes the shopping list.
model: openai:gpt-5-mini

# Every agent replies in ReAct tags, so the model needs no tool calling.
agents:
  - name: supervisor
    type: supervisor
    description: Routes requests about meals
  - name: cook
    description: Records allergies, suggests and plans meals, and advises on substitutes and leftovers
    tools: [tools:add_allergy, tools:remove_allergy, tools:find_recipes, tools:plan_meal]
    return_direct: true
  - name: notes
    type: session_manager
    description: Remembers, lists and forgets likes and dislikes. Allergies go to the cook
    reply_format: tags
    return_direct: true
  - name: shopping
    type: custom
    description: Writes the shopping list for the meals planned so far
    handler: agents:shopping_list
    return_direct: true

context:
  # Allergies are written with a high priority, so they are the last to be evicted.
  eviction_strategy: priority

session:
  memory: summary
  max_turns: 20

policy:
  tools:
    remove_allergy: {approval: always}
