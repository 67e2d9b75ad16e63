description: An accounts-payable assistant. It looks invoices up, pays them, and reconciles with the bank.
model: openai:gpt-5-mini
timezone: Europe/Paris

agents:
  - name: clerk
    description: Talks with the user
    prompt_file: prompts/clerk.md
    tools:
      - tools:find_invoices
      - tools:start_payment
      - tools:withdraw_payment
      - tools:reconcile
      - search_documents
      - ask_user
  - name: payer
    type: custom
    description: Sees one payment through its approvals and the bank, with no model
    handler: payer:payer
    tools: [payer:pay, payer:record_outcome]

# `start_payment` sends a turn whose input is a payment. Any other turn is chat.
graph:
  steps: [{id: clerk}, {id: payer}]
  edges:
    - {from: start, to: payer, condition: {type: jinja2, template: "{{ input.payment is defined }}"}}
    - {from: start, to: clerk, condition: {type: jinja2, template: "{{ input.payment is undefined }}"}}

# The payment policy and the suppliers' terms.
builtin_tools: {documents: documents, max_passages: 2}

policy:
  tools:
    search_documents: {read_only: true}
    pay:
      approval:
        - {when: "args.amount > 1000", role: finance}
        - {when: "args.amount > 10000", role: finance, count: 2, not_requester: true}
      # The bank takes each idempotency key once, so a call that was cut off can just be made again.
      on_crash: retry

schedules:
  reconcile: {cron: "0 7 * * 1-5", timezone: Europe/Paris, message: Reconcile with the bank, tenant_id: acme}

# Off until HOOK_URL is set. receiver.py is something to point it at.
notify:
  - {url: "${HOOK_URL:-}", secret_env: HOOK_SECRET, events: [approval, done]}
