# Replies for --scripted. They fit the sample only. The first draft writes to someone who is not in it.
planner:
  - when: generated sample CRM
    say: Keep each message short and warm, and open with the note where there is one.
specialist:
  - when: generated sample CRM
    say: |
      # Follow-up drafts

      ## Noor Sample

      - Due: 2026-03-07
      - Note: Send the reading list

      > Sorry to be slow with the reading list! Shall I send it over tonight?

      ## Ben Example

      - Due: 2026-03-16
      - Note: Ask how the move went

      > How did the move go? I still owe you a place for that lunch.

      ## Hugo Sample

      - Due: 2026-03-19
      - Note: Confirm the lunch booking

      > Are we still on for lunch? Say the word and I'll confirm the table.

      ## 示例甲

      - Due: 2026-03-21
      - Note: 问一下新工作的情况

      > 新工作适应得怎么样了？等你忙完这阵，我们一起吃个饭。

      ## Zed Invented

      - Due: 2026-03-26

      > How did the viewing go? I hope the flat hunt is nearly over.
evaluator:
  - say: PASS
fixer:
  - when: generated sample CRM
    say: |
      # Follow-up drafts

      ## Noor Sample

      - Due: 2026-03-07
      - Note: Send the reading list

      > Sorry to be slow with the reading list! Shall I send it over tonight?

      ## Ben Example

      - Due: 2026-03-16
      - Note: Ask how the move went

      > How did the move go? I still owe you a place for that lunch.

      ## Hugo Sample

      - Due: 2026-03-19
      - Note: Confirm the lunch booking

      > Are we still on for lunch? Say the word and I'll confirm the table.

      ## 示例甲

      - Due: 2026-03-21
      - Note: 问一下新工作的情况

      > 新工作适应得怎么样了？等你忙完这阵，我们一起吃个饭。

      ## Kira Sample

      - Due: 2026-03-26

      > How did the viewing go? I hope the flat hunt is nearly over.
