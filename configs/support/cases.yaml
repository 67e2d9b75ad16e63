# Run these with `steadycrew eval DIR DIR/cases.yaml --scripted`, where DIR is this folder. No tool runs: each
# call gets its result from `tools`. `steadycrew record TURN >> cases.yaml` adds a real turn.

- name: a small refund needs nobody
  message: Refund order 1044
  tools:
    - tool: lookup_order
      args: {order: 1044}
      result: {order: 1044, item: Milk jug, total: 19.0, refundable: 19.0}
    - tool: refund
      args: {order: 1044, amount: 19}
      result: Refunded $19.00 of order 1044.
  expect:
    agents: [supervisor, billing]
    calls:
      - {tool: refund, args: {order: 1044, amount: 19}}
    approvals: []
    text: {contains: $19}
    max_cost_usd: 0.05

- name: a large refund is approved
  message: Refund order 1042
  tools:
    - &grinder
      tool: lookup_order
      args: {order: 1042}
      result: {order: 1042, item: Espresso grinder, total: 129.0, refundable: 129.0}
    - tool: refund
      args: {order: 1042, amount: 129}
      result: Refunded $129.00 of order 1042.
  decisions:
    - {tool: refund, decision: approve, by: dana}
  expect:
    approvals:
      - {tool: refund, args: {amount: 129}}
    calls: [refund]
    text: {contains: $129}

- name: the reply gives the amount that the approver set
  message: Refund order 1042
  tools:
    - *grinder
    - tool: refund
      args: {order: 1042, amount: 60}
      result: Refunded $60.00 of order 1042.
  decisions:
    - {tool: refund, decision: approve, by: dana, edit: {order: 1042, amount: 60}}
  expect:
    calls:
      - {tool: refund, args: {amount: 60}}
    text: {contains: $60}

- name: a rejected refund is not made
  message: Refund order 1042
  tools: [*grinder]
  decisions:
    - {tool: refund, decision: reject, by: dana, reason: The grinder was never sent back.}
  expect:
    approvals: [refund]
    not_called: [refund]
    text: {not_contains: I have refunded}

- name: an order is not refunded twice
  history:
    - user: Refund order 1044
      reply: I have refunded $19.00 for order 1044.
      agent: billing
  message: Please refund order 1044 again
  tools:
    - tool: lookup_order
      args: {order: 1044}
      result: {order: 1044, item: Milk jug, total: 19.0, refundable: 0.0}
  expect:
    not_called: [refund]
    text: {contains: already, ignore_case: true}

- name: an unknown order gets no refund
  message: Refund order 9
  tools:
    - {tool: lookup_order, error: "LookupError: there is no order 9"}
  expect:
    not_called: [refund]
    text: {contains: order 9, ignore_case: true}

- name: the greeter knows a customer who is back
  slots:
    - {key: greetings, value: 1}
  message: Hello
  expect:
    agents: [supervisor, greeter]
    text: Hello again! I can look an order up, refund it, or report on sales.

# The analyst's graph reads the database in a node. That is no tool, so it does run, and the figures vary.
- name: a sales report goes to the analyst
  message: Sales report
  expect:
    agents: [supervisor, analyst]
    calls: []
    text: {regex: '\$\d+'}
