# Replies for --scripted. The first rule that fits gives the reply. The payer has no model, and so no rules.
clerk:
  - when: '(?i)^\W*(?:please )?pay (?:invoice )?(?:INV-?)?(\d+)\W*$'
    call: {start_payment: {invoice: 'INV-\1'}}
  - when: '(?i)^\W*(?:please )?pay (?:the )?([a-z]+)(?: invoice)?\W*$'
    call: {find_invoices: {search: '\1', state: open}}
  - when: '(?i)^\W*(?:please )?(?:withdraw|cancel)\b.*\b(INV-\d+)'
    call: {withdraw_payment: {invoice: '\1'}}
  - when: '(?i)^\W*(?:please )?reconcile\b'
    call: {reconcile: {}}
  - when: '(?i)^\W*(?:please )?pay\b'
    say: 'I pay one invoice at a time, in full. Try "Pay INV-101" or "Pay Paperworks".'
  - when: '(?is).*\b(policy|terms|contract|discount|fee|interest|approves?|disputes?|returns?|bank details)\b.*'
    call: {search_documents: {query: '\g<0>'}}
  - when: '(?i)\b(INV-\d+|Paperworks|Freightline|Steelyard|Cleanco)\b'
    call: {find_invoices: {search: '\1'}}
  - when: '(?i)\b(open|owe|due|unpaid)\b'
    call: {find_invoices: {state: open}}
  - when: '(?i)\b(invoices?|payments?|status|stands?)\b'
    call: {find_invoices: {}}
  - say: >-
      I look after invoices. With --scripted I know only a few requests: "List the invoices", "Pay Paperworks",
      "Pay INV-103", "How does INV-103 stand?", "Withdraw INV-103", "Reconcile" and
      "What are Steelyard's terms?".

  # Asked to pay a supplier: with one open invoice pay it, and with two ask which.
  - after: find_invoices
    asked: &paying '(?i)^\W*(?:please )?pay\b'
    when: '\A(INV-\d+) .*\Z'
    call: {start_payment: {invoice: '\1'}}
  - after: find_invoices
    asked: *paying
    when: '\A(INV-\d+) \(\w+, (.*?)\).*\n(INV-\d+) \(\w+, (.*?)\).*\Z'
    call: {ask_user: {question: 'Which one: \1 (\2) or \3 (\4)?', choices: ['\1', '\3']}}
  - after: ask_user
    when: '^INV-\d+$'
    call: {start_payment: {invoice: '\g<0>'}}
  - after: ask_user
    say: I have paid nothing, since I don't know which invoice you meant.

  - after: start_payment
    when: '^Started the payment of (INV-\d+).*'
    say: '\g<0> Ask me "How does \1 stand?" at any time.'
  - after: '*'
    when: '(?s)^(?:\w*(?:Error|Exception): )*(.+)'
    say: '\1'
