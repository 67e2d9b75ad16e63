name: report
model: {name: "openai:gpt-5-mini", base_url: "${MOCK_PROVIDER_URL}"}
pse:
  data: parts:count_stock
  normalize: parts:tidy
  verify: parts:check_report
  tools: [parts:refund]
  max_retries: 1
policy:
  approval_timeout_seconds: 315360000
  tools:
    refund: {approval: "args.order == 7", cost_usd: 0.05}
