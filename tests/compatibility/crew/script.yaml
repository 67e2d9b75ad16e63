supervisor:
  - {when: '^refund', call: {transfer_to_billing: {task: Refund}}}
  - {when: '^count', call: {transfer_to_counter: {task: Count}}}
  - {when: '^map', call: {transfer_to_pipeline: {task: one bad two three}}}
  - {when: '^team', call: {transfer_to_pair: {task: two words}}}
  - {when: '^break', call: [{transfer_to_pair: {task: first}}, {transfer_to_fragile: {task: Try}}]}
  - {after: 'transfer_to_*', call: {finish: {}}}
  - {say: Hello}
billing:
  - call:
      - request_slot: {slots: [rules]}
      - store_memory: {key: pet, value: a cat}
      - set_slot: {key: language, value: French, tier: long_term}
      - refund: {order: 7}
  - {after: refund, when: '.*\Z', say: '\g<0>'}
summary:
  - say: A refund was made.
