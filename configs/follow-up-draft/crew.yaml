model: openai:gpt-5-mini
python_path: [..]  # for the shared `crm` package
pse:
  data: task:load_data
  verify: task:verify_fn
  normalize: task:normalize
  render: task:render
  max_retries: 3
