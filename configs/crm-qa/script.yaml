# Replies for --scripted. They fit the sample only. The first draft gives 3 orphan chats for 13.
planner:
  - when: generated sample CRM
    say: Lead with the duplicates and the orphans, then list the rest by severity.
specialist:
  - when: generated sample CRM
    say: |
      # CRM data quality

      The data needs attention: some people were imported twice, and deleted contacts left rows behind.

      | Check | Severity | Count |
      | --- | --- | --- |
      | duplicate_wechat_id | high | 2 |
      | duplicate_clean_id | high | 3 |
      | orphan_chats | high | 3 |
      | orphan_records | high | 4 |
      | future_dates | high | 1 |
      | unchanged_names | medium | 5 |
      | chats_without_contact | medium | 7 |
      | dates_before_2000 | medium | 1 |
      | missing_clean_id | low | 6 |
      | empty_records | low | 2 |
      | empty_chats | low | 3 |
      | records_far_from_chats | info | 3 |
      | chats_without_record | info | 2 |

      Back up the database and merge the duplicates first. Then restore the deleted contacts, or remove their rows.
evaluator:
  - say: PASS
fixer:
  - when: generated sample CRM
    say: |
      # CRM data quality

      The data needs attention: some people were imported twice, and deleted contacts left rows behind.

      | Check | Severity | Count |
      | --- | --- | --- |
      | duplicate_wechat_id | high | 2 |
      | duplicate_clean_id | high | 3 |
      | orphan_chats | high | 13 |
      | orphan_records | high | 4 |
      | future_dates | high | 1 |
      | unchanged_names | medium | 5 |
      | chats_without_contact | medium | 7 |
      | dates_before_2000 | medium | 1 |
      | missing_clean_id | low | 6 |
      | empty_records | low | 2 |
      | empty_chats | low | 3 |
      | records_far_from_chats | info | 3 |
      | chats_without_record | info | 2 |

      Back up the database and merge the duplicates first. Then restore the deleted contacts, or remove their rows.
