description: A shop's support desk. It looks orders up, refunds them, and reports on sales.
model: openai:gpt-5-mini

agents:
  - name: supervisor
    type: supervisor
    description: Routes customer requests
  - name: billing
    description: Looks orders up and refunds them
    prompt_file: prompts/billing.md
    tools: [tools:lookup_order, tools:refund]
    return_direct: true
  - name: analyst
    type: graph
    description: Reports on sales and refunds across all orders
    graph: graphs:analyst
    return_direct: true
  - name: greeter
    type: custom
    description: Answers a greeting, and says what the desk can do
    handler: agents:Greeter
    return_direct: true

policy:
  tools:
    refund: {approval: "args.amount > 50"}
