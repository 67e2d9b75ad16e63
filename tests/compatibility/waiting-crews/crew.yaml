# Recordings were made from the crews in this folder, and hold their versions. To cover more, add a crew.
name: office
model: {name: "openai:gpt-5-mini", base_url: "${MOCK_PROVIDER_URL}"}
agents:
  supervisor: {type: supervisor}
  clerk:
    tools: [parts:look_up, parts:refund]
    middleware: [metrics, parts:Signing]
    return_direct: true
  looping: {type: graph, graph: parts:looping, return_direct: true}
  careful: {type: graph, graph: parts:careful, return_direct: true}
  keeper: {type: graph, graph: parts:keeper, return_direct: true}
  teller:
    type: custom
    handler: parts:Teller
    middleware: [circuit_breaker, parts:Signing]
    return_direct: true
  orders: {type: custom, handler: parts:orders}
  settle: {type: custom, handler: parts:settle}
  total: {type: custom, handler: parts:total}
  # No turn goes here. The names, descriptions and arguments of these tools are part of the crew's version.
  handyman:
    tools:
      [read_file, write_file, query_sql, run_bash, get_messages, get_summary, save_summary, store_memory,
       recall_memory, search_memories, search_memories_by_user, list_memories, update_memory, delete_memory,
       set_slot]
builtin_tools: {database: unused.db}
graph:
  steps: [{id: orders}, {id: settle, concurrency: 1}, {id: total}]
  edges:
    - {from: orders, to: settle, map: true}
    - {from: settle, to: total, join: true}
policy:
  approval_timeout_seconds: 315360000  # Ten years, which is the most.
  tools:
    refund: {approval: "args.order == 7", cost_usd: 0.05}
