# Every kind of step, in one crew. The recordings beside this folder were made from it.
name: compatibility
agents:
  supervisor: {type: supervisor}
  billing: {tools: [parts:refund, store_memory, set_slot], return_direct: true}
  counter: {type: graph, graph: parts:counter, return_direct: true}
  fragile: {type: custom, handler: parts:fragile, middleware: [tenant_isolation]}
  words: {type: custom, handler: parts:words}
  shout: {type: custom, handler: parts:shout}
  total: {type: custom, handler: parts:total}
teams:
  pair: {mode: parallel, members: [words, {name: shout, prompt_template: "Say {{ input }}"}]}
graph:
  steps: [{id: words}, {id: shout, on_error: collect, concurrency: 2}, {id: total}]
  edges:
    - {from: words, to: shout, map: true, condition: {type: word_match, words: [one]}}
    - {from: shout, to: total, join: true, delay: 0.1}
session: {memory: summary, max_turns: 3}
limits: {max_history_events: 35}
policy:
  approval_timeout_seconds: 3
  budget: {daily_limit_usd: 2}
  tools:
    refund: {approval: always, cost_usd: 0.05}
