"""The checks. Each yields a line for every place where the product and the ledger disagree."""

from tests.chaos.checks import accounts, conversations, endings, permissions, repeats, results, rules, waits

CHECKS = {
    "turns lost, failed or stuck": endings.lost_or_stuck,
    "workers that exited or never came back": endings.workers_lost,
    "calls repeated without cause": repeats.without_cause,
    "recorded calls repeated": repeats.after_the_record,
    "gated calls run unapproved": permissions.unapproved,
    "banned calls run": permissions.banned,
    "decisions refused": permissions.refused,
    "calls repeated after their wait was recorded": waits.repeated,
    "waits with a wrong or doubled result": waits.wrong_value,
    "deliveries dropped or refused": waits.dropped,
    "ruled calls run without their people": rules.too_few_people,
    "votes dropped or wrongly counted": rules.miscounted,
    "votes not audited once": rules.misaudited,
    "false records": results.false_records,
    "results wrong or lost": results.wrong_or_lost,
    "messages or events doubled or out of order": conversations.disordered,
    "wrong conversations sent to the model": conversations.wrongly_shown,
    "audit events or charges doubled or lost": accounts.miscounted,
}
