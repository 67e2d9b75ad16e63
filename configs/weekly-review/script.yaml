# Replies for --scripted. They fit the sample only. The first draft swaps two counts.
planner:
  - when: generated sample CRM
    say: Start with the streak, then the long silences, and end on the overdue follow-ups.
specialist:
  - when: generated sample CRM
    say: |
      # Weekly relationship review

      You kept in touch every day, but several old friends have gone quiet.

      - total_contacts: 48
      - week_interactions: 6
      - week_contacts: 6
      - streak: 7 days
      - month_contacts: 17
      - new_contacts_this_week: 1
      - chat_messages_total: 321
      - contact_records_total: 158
      - active_30d: 18
      - stale_30d: 21
      - never_interacted: 9
      - follow_up_overdue: 2
      - follow_up_due_7d: 3

      ## Longest silences

      Pia Example (365 days), Omar Example (310 days), Noor Example (260 days), Mina Example (200 days),
      Leo Example (170 days), Kira Example (140 days), Jon Example (125 days), Ines Example (110 days),
      Hugo Example (96 days), Gita Example (84 days), Finn Example (70 days), Elif Example (63 days),
      示例乙 (58 days), Dev Example (55 days) and Cleo Example (47 days).

      ## Follow-ups

      - Noor Sample, 2026-03-07: Send the reading list
      - Ben Example, 2026-03-16: Ask how the move went
      - Hugo Sample, 2026-03-19: Confirm the lunch booking
      - 示例甲, 2026-03-21: 问一下新工作的情况
      - Kira Sample, 2026-03-26

      ## Groups

      friends: 16, colleagues: 8, family: 8, clients: 8, ungrouped: 8

      ## Next week

      Write to Noor Sample and Ben Example first, then call Noor Example.
evaluator:
  - say: PASS
fixer:
  - when: generated sample CRM
    say: |
      # Weekly relationship review

      You kept in touch every day, but several old friends have gone quiet.

      - total_contacts: 48
      - week_interactions: 6
      - week_contacts: 6
      - streak: 7 days
      - month_contacts: 17
      - new_contacts_this_week: 1
      - chat_messages_total: 321
      - contact_records_total: 158
      - active_30d: 21
      - stale_30d: 18
      - never_interacted: 9
      - follow_up_overdue: 2
      - follow_up_due_7d: 3

      ## Longest silences

      Pia Example (365 days), Omar Example (310 days), Noor Example (260 days), Mina Example (200 days),
      Leo Example (170 days), Kira Example (140 days), Jon Example (125 days), Ines Example (110 days),
      Hugo Example (96 days), Gita Example (84 days), Finn Example (70 days), Elif Example (63 days),
      示例乙 (58 days), Dev Example (55 days) and Cleo Example (47 days).

      ## Follow-ups

      - Noor Sample, 2026-03-07: Send the reading list
      - Ben Example, 2026-03-16: Ask how the move went
      - Hugo Sample, 2026-03-19: Confirm the lunch booking
      - 示例甲, 2026-03-21: 问一下新工作的情况
      - Kira Sample, 2026-03-26

      ## Groups

      friends: 16, colleagues: 8, family: 8, clients: 8, ungrouped: 8

      ## Next week

      Write to Noor Sample and Ben Example first, then call Noor Example.
