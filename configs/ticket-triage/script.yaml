# Replies for --scripted. The summary and the escalation fit the sample only.
classify:
  - when: charged twice
    say: {category: billing, urgent: true, summary: A double charge overdrew the account.}
  - when: invoices
    say: {category: billing, urgent: false, summary: Wants last year's invoices.}
  - when: (CSV|PDF).* crashes
    say: {category: bug, urgent: false, summary: 'The \1 export crashes.'}
  - when: can log in
    say: {category: account, urgent: true, summary: The whole team is locked out.}
  - when: add (a [^?.]+)
    say: {category: feature, urgent: false, summary: 'Wants \1.'}
  - when: Thanks
    say: {category: other, urgent: false, summary: Says thanks.}
summarise:
  - when: export crashes
    say: Exports cause most of the trouble, in both formats. Fix their crashes before adding schedules.
escalate:
  - when: T-104
    say: |
      - T-101: refund the second March charge.
      - T-104: check the team's sign-in logs since this morning.
