name: studio
model: {name: "openai:gpt-5-mini", base_url: "${MOCK_PROVIDER_URL}"}
timezone: Asia/Tokyo
agents:
  supervisor: {type: supervisor}
  viewer:
    system_prompt: Today is {steadycrew.date}.
    tools: [studio:photo, parts:refund]
    return_direct: true
  archivist: {type: graph, graph: studio:archivist, return_direct: true}
limits: {max_steps: 100}
session: {embeddings: studio:Letters}
policy:
  approval_timeout_seconds: 315360000
  tools:
    refund: {approval: always}
