# Replies for --scripted, by agent. The first rule that fits gives the reply.
# `when` is searched for in the last message, `after` names the tool whose result that is,
# and \1 stands for the first group that `when` matched.
supervisor:
  - when: '(?i).*\border\W*\d+.*'
    call: {transfer_to_billing: {task: '\g<0>'}}
  - when: '(?i).*\b(sales|report|figures)\b.*'
    call: {transfer_to_analyst: {task: '\g<0>'}}
  - when: '(?i)^\W*(hello|hi|hey)\b'
    call: {transfer_to_greeter: {task: Greet the customer.}}
  - when: '(?i)refund|order|money|help|\?'
    say: 'With --scripted I know only a few requests. Try "Refund order 1042", "Where is order 1041?" or "Sales report".'

billing:
  - when: '(?i)order\W*(\d+)'
    call: {lookup_order: {order: '\1'}}
  - after: lookup_order
    when: '"order": (\d+).*"refundable": 0\.0\}'
    say: 'Order \1 has already been refunded in full.'
  - after: lookup_order
    asked: '(?i)refund'
    when: '"order": (\d+).*"refundable": ([\d.]+)'
    call: {refund: {order: '\1', amount: '\2'}}
  - after: lookup_order
    when: '"order": (\d+), "item": "(.*)", "total": (\d+(?:\.\d*[1-9])?)'
    say: 'Order \1 is one \2, for $\3.'
  - after: refund
    when: 'Refunded (\S+) of order (\d+)'
    say: 'Done: I have refunded \1 for order \2. It should reach your card within five days.'
  - after: '*'
    when: '(?:\(The approver changed.*\s*)?(?:\w+Error: )?(.+)'
    say: 'Sorry, I could not do that: \1'

analyst:
  - when: 'Figures: (.*)'
    say: 'So far the shop has had \1.'
