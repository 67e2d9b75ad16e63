name: local
model: {name: "openai:gpt-5-mini", base_url: "${MOCK_PROVIDER_URL}"}
agents:
  clerk: {tools: [parts:look_up, parts:refund]}
execution: {local_steps: true}
policy:
  approval_timeout_seconds: 315360000
  tools:
    refund: {approval: "args.order == 7", cost_usd: 0.05}
