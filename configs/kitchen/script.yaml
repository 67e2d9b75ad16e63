# Replies for --scripted. A ReAct step is written as a mapping, and an action's result is an <observation>.
supervisor:
  - when: '(?i).*\bshopping\b.*'
    say: {thought: A list., action: decide, action_params: {next_agent: shopping, content: '\g<0>'}}
  - when: '(?i).*\b(remember|forget)\b.*'
    say: {thought: A memory., action: decide, action_params: {next_agent: notes, content: '\g<0>'}}
  - when: '(?i).*\b(allergic|cook|plan|instead of)\b.*'
    say: {thought: For the cook., action: decide, action_params: {next_agent: cook, content: '\g<0>'}}

cook:
  - when: '<observation>\{"allergies": \[(.*)\]\}'
    say: {thought: Recorded., action: complete, action_params: {content: 'Allergies on record: [\1].'}}
  - when: '<observation>(Planned .*)</'
    say: {thought: Planned., action: complete, action_params: {content: '\1'}}
  - when: '<observation>Now in your instructions'
    say:
      thought: The table has it.
      action: complete
      action_params: {content: 'Use the same amount of sunflower seed butter.'}
  - when: '(?s)<observation>(?:\w+Error: |The call was not made\. ?)(.*)</'
    say: {thought: Refused., action: complete, action_params: {content: 'I could not do that: \1'}}
  - when: '<observation>(.*)</'
    say: {thought: Found., action: complete, action_params: {content: 'You could cook: \1.'}}
  - when: '(?i)no longer allergic to (\w+)'
    say: {thought: Remove it., action: remove_allergy, action_params: {allergen: '\1'}}
  - when: '(?i)allergic to (\w+)'
    say: {thought: Record it., action: add_allergy, action_params: {allergen: '\1'}}
  - when: '(?i)plan (.+) for (\d+)'
    say: {thought: Plan it., action: plan_meal, action_params: {recipe: '\1', people: '\2'}}
  - when: '(?i)instead of peanut butter'
    say: {thought: Look it up., action: request_slot, action_params: {slot: substitutes}}
  - when: '(?i)cook in (\d+) minutes'
    say: {thought: Search., action: find_recipes, action_params: {max_minutes: '\1'}}
  - when: '(?i)what .*\bcook\b'
    say: {thought: Search., action: find_recipes, action_params: {}}

notes:
  - when: '<observation>\[\{"key": "[^"]*", "value": "([^"]*)"'
    say: {thought: Found., action: complete, action_params: {content: 'You last told me: \1.'}}
  - when: '<observation>\[\]'
    say: {thought: Nothing., action: complete, action_params: {content: You have told me nothing yet.}}
  - when: '<observation>(.*)</'
    say: {thought: Done., action: complete, action_params: {content: '\1'}}
  - when: '(?i)remember that (.*?(\w+))\W*\n'
    say: {thought: Keep it., action: store_memory, action_params: {key: '\2', value: '\1'}}
  - when: '(?i)forget .*?(\w+)\W*\n'
    say: {thought: Drop it., action: delete_memory, action_params: {key: '\1'}}
  - when: '(?i)what do you remember'
    say: {thought: List them., action: list_memories, action_params: {}}
