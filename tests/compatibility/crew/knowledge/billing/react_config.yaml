slots:
  rules: {description: The refund rules, modules: [rules.md]}
