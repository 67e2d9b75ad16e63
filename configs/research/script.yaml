# Replies for --scripted. Only the model is scripted: the report holds whatever the searches find.
researcher:
  - when: '(?s).+'
    call:
      - search_documents: {query: '\g<0>'}
      - search_documents: {query: 'limits of \g<0>'}
  - after: search_documents
    when: '^Nothing matches'
    say: The documents say nothing on that. They cover agent governance, budgets, approvals and audit.
  - after: search_documents
    when: '(?s).*\n> .*'
    call: {transfer_to_writer: {task: "Findings:\n\\g<0>"}}
  - after: '*'
    when: '.+'
    say: 'I had to stop. \g<0>'

writer:
  - when: '(?s)Findings:\n(.+)'
    call: {compose_report: {title: Research summary, findings: '\1'}}
  - after: compose_report
    when: '(?s)^# .+'
    call: {transfer_to_critic: {task: '\g<0>'}}
  - after: '*'
    when: '.+'
    say: 'I had to stop. \g<0>'

critic:
  - when: '(?s)# Research summary.+'
    call: {review_text: {report: '\g<0>'}}
  - after: review_text
    when: '(?s)^Passed:\n(.+)'
    call: {write_file: {path: report.md, content: '\1'}}
  - after: write_file
    when: 'Wrote .+ to (.+)\.'
    say: 'The report passed review, and is saved as reports/\1.'
  - after: '*'
    when: '.+'
    say: 'The report was not saved. \g<0>'
