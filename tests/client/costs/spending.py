"""A crew whose turns cost what their message says."""

from steadycrew.store.crew import tenant_limits

# The message "search" costs $0.25, and any other nothing.
CREW = """
agents: {a: {tools: [tools:search, tools:wait]}}
policy: {tools: {search: {cost_usd: 0.25}, wait: {approval: always}}, budget: %s}
"""
FILES = {
    "tools.py": '''
    def search():
        """Search."""
        return "found"

    def wait():
        """Wait."""
        return "waited"
    ''',
    "script.yaml": """
    a:
      - {when: '^search$', call: {search: {}}}
      - {when: '^wait$', call: {wait: {}}}
      - {after: wait, call: {search: {}}}
      - {after: '*', when: '.+', say: '\\g<0>'}
    """,
}


async def serve(lab, budget="{}"):
    await lab.serve(CREW % budget, FILES, scripted=True)


async def search(lab, tenant=None, user=None):
    return (await lab.run("search", tenant_id=tenant, user_id=user)).output


def rows(report):
    assert round(sum(row.spent_usd for row in report.rows), 9) == report.spent_usd
    return [(row.tenant_id, row.user_id or row.name, row.note, row.spent_usd) for row in report.rows]


def trust_briefly(monkeypatch):
    """Setting a tenant's first limit waits for this long."""
    monkeypatch.setattr(tenant_limits, "TRUSTED_SECONDS", 0.05)
