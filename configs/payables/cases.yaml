# Run these with `steadycrew eval configs/payables configs/payables/cases.yaml --scripted`. Only the search
# runs, so neither the books nor the bank are touched.

# The clerk

- name: the clerk asks which of two invoices to pay
  user: requester
  tenant: acme
  message: Pay Paperworks
  tools:
    - tool: find_invoices
      result: |-
        INV-101 (Paperworks, 240.00 EUR) is open.
        INV-102 (Paperworks, 615.50 EUR) is open.
    # The user's answer is the result of `ask_user`.
    - {tool: ask_user, result: INV-102}
    - tool: start_payment
      args: {invoice: INV-102}
      result: Started the payment of INV-102 (Paperworks, 615.50 EUR) in turn turn-1.
  expect:
    agents: [clerk]
    calls:
      - ask_user
      - {tool: start_payment, args: {invoice: INV-102}}
    text: {contains: INV-102}

- name: nothing is paid if the user doesn't answer
  message: Pay Paperworks
  tools:
    - tool: find_invoices
      result: |-
        INV-101 (Paperworks, 240.00 EUR) is open.
        INV-102 (Paperworks, 615.50 EUR) is open.
    - {tool: ask_user, error: The user didn't answer in time.}
  expect:
    calls: [ask_user]
    not_called: [start_payment]

- name: asking after a payment doesn't start another
  history:
    - user: Pay INV-101
      reply: Started the payment of INV-101.
      agent: clerk
  message: How does INV-101 stand?
  tools:
    - {tool: find_invoices, result: "INV-101 (Paperworks, 240.00 EUR) is paid."}
  expect:
    not_called: [start_payment]
    text: {contains: paid}

- name: the clerk looks a supplier's terms up, and names the file
  message: What interest does Steelyard charge if we are late?
  expect:
    calls: [search_documents]
    not_called: [start_payment]
    text: {contains: steelyard.txt}

# The payer. The result of `pay` is the bank's answer, which ended its wait.

- name: a small payment needs nobody
  input:
    payment: {invoice: INV-101, supplier: Paperworks, amount: "240.00"}
  tools:
    - {tool: pay, result: {paid: true}}
    - {tool: record_outcome, result: INV-101 is paid.}
  expect:
    agents: [payer]
    approvals: []
    calls:
      - {tool: pay, args: {invoice: INV-101, amount: "240.00"}}
      - {tool: record_outcome, args: {paid: true}}
    max_cost_usd: 0

- name: a large payment is approved, and the bank refuses it
  user: requester
  input: &large
    payment: {invoice: INV-104, supplier: Steelyard, amount: "18500.00"}
  decisions:
    - {tool: pay, decision: approve, by: finance-1}
  tools:
    - {tool: pay, result: {paid: false}}
    - {tool: record_outcome, result: INV-104 was refused by the bank.}
  expect:
    approvals: [pay]
    calls:
      - {tool: record_outcome, args: {paid: false}}

- name: a rejected payment never reaches the bank
  user: requester
  input: *large
  decisions:
    - {tool: pay, decision: reject, by: finance-1, reason: The steel never came.}
  tools:
    - {tool: record_outcome, result: INV-104 is open.}
  expect:
    not_called: [pay]
    calls:
      - {tool: record_outcome, args: {paid: null}}

- name: a bank that never answers leaves the outcome unknown
  input:
    payment: {invoice: INV-101, supplier: Paperworks, amount: "240.00"}
  tools:
    - {tool: pay, error: No answer came., timed_out: true}
    - {tool: record_outcome, result: The outcome of INV-101 is unknown.}
  expect:
    calls:
      - {tool: record_outcome, args: {paid: null, problem: No answer came.}}
