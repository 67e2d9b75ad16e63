model: openai:gpt-5-mini
pse:
  data: task:load_data
  verify: task:verify_fn
  normalize: task:normalize
  render: task:render
  max_retries: 3
