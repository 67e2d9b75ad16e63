name: treasury
model: {name: "openai:gpt-5-mini", base_url: "${MOCK_PROVIDER_URL}"}
agents:
  supervisor: {type: supervisor}
  payer: {tools: [treasury:pay, treasury:wire, ask_user], return_direct: true}
  looping: {type: graph, graph: treasury:looping, tools: [treasury:pay], return_direct: true}
  waiter: {type: custom, handler: treasury:waiter, return_direct: true}
guardrails:
  input: [{type: pii, action: redact}]
policy:
  approval_timeout_seconds: 315360000
  tools:
    wire:
      approval: [{when: "args.amount > 10", role: finance, count: 2, not_requester: true}]
