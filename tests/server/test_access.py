"""Every route, tried by every kind of caller."""

import re

from fastapi.routing import iter_route_contexts

from steadycrew.server import create_app
from steadycrew.server.errors import NOT_FOUND
from tests.support.desk import TOOLS
from tests.support.provider import call
from tests.support.web import ok

CREW = """
agents: {billing: {system_prompt: SECRET prompt, tools: [tools:refund]}}
policy: {tools: {refund: {approval: [{when: always, role: finance}]}}}
"""
# The data is the owner's, in the test's tenant. "other ..." is in another, and "loose ..." in none.
CALLERS = {
    "owner": (),
    "neighbour": (),
    "approver": ("approver",),
    "finance": ("finance",),
    "legal": ("legal",),
    "service": ("service",),
    "operator": ("operator",),
    "other owner": (),
    "other approver": ("approver", "finance"),
    "other service": ("service",),
    "other operator": ("operator",),
    "loose owner": (),
    "loose approver": ("approver", "finance"),
    "loose service": ("service",),
    "admin": ("operator",),
}
ANYONE = set(CALLERS)
PUBLIC = ANYONE | {"stranger"}
ITS_READERS = {"owner", "service", "operator", "admin"}
ITS_DECIDERS = {"approver", "finance", "operator", "admin"}
ITS_OPERATORS = {"operator", "admin"}
OPERATORS = ITS_OPERATORS | {"other operator"}
SERVICES = OPERATORS | {"service", "other service", "loose service"}

IN_TENANT = "?tenant_id=TENANT"
# A route: who gets past its checks, who else may see the owner's data in its answer, and what to send.
# Whatever is sent either changes nothing, or is refused for its content once the caller has been let in.
ROUTES = {
    "GET /healthz": (PUBLIC, set()),
    "GET /static/{path}": (PUBLIC, set()),
    "GET /signin": (PUBLIC, set()),
    "POST /signin": (set(), set()),  # A bearer token is no way to sign a browser in.
    "GET /signin/provider": (set(), set()),  # There is no provider.
    "GET /signin/callback": (set(), set()),
    "POST /signout": (PUBLIC, set()),
    "GET /openapi.json": (ANYONE, set()),
    "GET /v1/me": (ANYONE, set()),
    "GET /v1/doctor": ({"admin"}, set()),
    "GET /v1/crews": (ANYONE, set()),
    "GET /v1/crews/{crew}": (ANYONE, set()),
    "POST /v1/crews/{crew}/turns": (ANYONE, set(), {"message": ""}),
    "GET /v1/turns": (ANYONE, ITS_READERS),
    "GET /v1/turns/{turn_id}": (ITS_READERS, ITS_READERS),
    "GET /v1/turns/{turn_id}/events": (ITS_READERS, ITS_READERS),
    "POST /v1/turns/{turn_id}/cancel": (ITS_READERS, ITS_READERS),
    "POST /v1/turns/{turn_id}/retry": (ITS_READERS, ITS_READERS),
    "GET /v1/turns/{turn_id}/request": (ITS_OPERATORS, ITS_OPERATORS),
    "GET /v1/turns/{turn_id}/case": (ITS_OPERATORS, ITS_OPERATORS),
    "POST /v1/turns/{turn_id}/fork": (ITS_OPERATORS, set(), {"message": ""}),
    "GET /v1/approvals": (ANYONE, ITS_DECIDERS),
    "GET /v1/approvals/{approval_id}": (ITS_DECIDERS, ITS_DECIDERS),
    "POST /v1/approvals/{approval_id}/decision": (ITS_DECIDERS, set(), {"decision": "answer", "value": 1}),
    "GET /v1/crews/{crew}/sessions": (ANYONE, ITS_READERS),
    "GET /v1/crews/{crew}/sessions/{session_id}": (ITS_READERS, ITS_READERS),
    "GET /v1/crews/{crew}/attachments": (ITS_READERS, ITS_READERS, "?session_id=owned"),
    "GET /v1/crews/{crew}/attachments/{name}": (ITS_READERS, ITS_READERS, "?session_id=owned"),
    "GET /v1/crews/{crew}/memories": (ITS_OPERATORS, set(), IN_TENANT + "&user_id=owner"),
    "POST /v1/crews/{crew}/deliveries": (SERVICES, set(), {"key": "k"}),
    "GET /v1/crews/{crew}/audit": (OPERATORS, ITS_OPERATORS),
    "GET /v1/crews/{crew}/budget": (OPERATORS, set()),
    "GET /v1/crews/{crew}/tenant-limits": (OPERATORS, set()),
    "GET /v1/crews/{crew}/tenant-limits/{tenant_id}": (ITS_OPERATORS, set()),
    "PUT /v1/crews/{crew}/tenant-limits/{tenant_id}": ({"admin"}, set(), {}),
    "DELETE /v1/crews/{crew}/tenant-limits/{tenant_id}": ({"admin"}, set()),
    "GET /v1/crews/{crew}/schedules": (OPERATORS, ITS_OPERATORS),
    "PUT /v1/crews/{crew}/schedules/{name}": (OPERATORS, set(), {}),
    "POST /v1/crews/{crew}/schedules/{name}/{action}": (ITS_OPERATORS, ITS_OPERATORS),
    "POST /ag-ui/{crew}": (ANYONE, set(), {"threadId": "t", "runId": "r", "messages": []}),
    "GET /openai/v1/models": (ANYONE, set()),
    "GET /openai/v1/models/{crew}": (ANYONE, set()),
    "POST /openai/v1/chat/completions": (ANYONE, set(), {}),
    "POST /codec/{direction}": ({"admin"}, set(), {"payloads": []}),
    "GET /": (ANYONE, set()),
    "GET /menu": (ANYONE, set()),
    "GET /inbox": (ANYONE, ITS_DECIDERS),
    "GET /inbox/{approval_id}": (ITS_DECIDERS | ITS_READERS, ITS_DECIDERS),
    "POST /inbox/{approval_id}": (ITS_DECIDERS, set()),
    "GET /chat": (ANYONE, {"owner"}),
    "GET /chat/{crew}/{session_id}": ({"owner"}, {"owner"}),
    "POST /chat/{crew}": (ANYONE, set()),
    "GET /replies/{turn_id}": (ITS_READERS, ITS_READERS),
    "GET /turns": (ANYONE, ITS_READERS),
    "GET /turns/{turn_id}": (ITS_READERS, ITS_READERS),
    "GET /turns/{turn_id}/request": (ITS_OPERATORS, ITS_OPERATORS),
    "GET /turns/{turn_id}/case": (ITS_OPERATORS, ITS_OPERATORS),
    "GET /turns/{turn_id}/fork": (ITS_OPERATORS, ITS_OPERATORS),
    "POST /turns/{turn_id}/fork": (OPERATORS, set()),
    "POST /turns/{turn_id}/{action}": (ITS_READERS, ITS_READERS),
    "GET /crews": (OPERATORS, set()),
    "GET /crews/{name}": (OPERATORS, ITS_OPERATORS),
    "GET /crews/{name}/audit": (OPERATORS, ITS_OPERATORS),
    "POST /crews/{name}/schedules/{schedule}/{action}": (ITS_OPERATORS, set()),
    # These go last, and only the last caller to be let in finds the thing still there.
    "DELETE /v1/crews/{crew}/schedules/{name}": ({"operator"}, {"operator"}),
    "DELETE /v1/crews/{crew}/sessions/{session_id}": ({"operator"}, set()),
    "DELETE /v1/users/{user_id}": (ITS_OPERATORS, set(), IN_TENANT),
}


async def test_the_table_lists_every_route(lab):
    routes = iter_route_contexts(create_app(lab.client).routes)
    served = {
        f"{method} {route.path_format}"
        for route in routes
        for method in route.methods or ["GET"]
        if method != "HEAD"
    }
    assert served == set(ROUTES)


async def test_each_route_lets_in_only_its_callers_and_shows_each_only_their_own(lab, web, provider):
    await lab.serve(CREW, TOOLS)
    owner = {"user_id": "owner", "tenant_id": web.tenant}
    provider.queue(call("refund", order=1, amount=5), "Done", call("refund", order=2, amount=5))
    # All of the owner's data has the word "owned" in its id.
    ended = await lab.send("owned", turn_id=f"owned/{lab.name}", session_id="owned/s", **owner)
    await lab.client.approve((await lab.approval(ended)).id, by="f", roles=["finance"])
    await ended.result()
    files = [("owned", b"owned")]
    approval = await lab.approval(
        await lab.send("owned", turn_id=f"owned-{lab.name}", session_id="owned", attachments=files, **owner)
    )
    await lab.client.schedule(lab.name, "owned", "Hello", cron="@yearly", **owner)

    callers = {"stranger": await web.http()}
    for name, roles in CALLERS.items():
        place, _, caller_id = name.rpartition(" ")
        tenant = {"": web.tenant, "other": f"other-{web.tenant}", "loose": None}[place]
        callers[name] = await web.caller(caller_id, *roles, tenant=None if name == "admin" else tenant)
    ids = {"crew": lab.name, "turn_id": ended.turn_id, "approval_id": approval.id, "session_id": "owned/s"}
    ids |= {"schedule": "owned", "user_id": "owner", "path": "base.css", "tenant_id": web.tenant}
    ids["direction"] = "decode"

    wrong = []
    for route, (allowed, sees, *sent) in ROUTES.items():
        method, template = route.split()
        names = {
            "name": "owned" if "/v1/" in route else lab.name,
            "action": "pause" if "sched" in route else "cancel",
        }
        query = "".join(one.replace("TENANT", web.tenant) for one in sent if isinstance(one, str))
        body = next((one for one in sent if isinstance(one, dict)), None)
        path = template.format(**ids, **names) + (query or f"?crew={lab.name}")
        for name in sorted(callers, key=lambda name: (name == "admin", name in allowed)):
            response = await callers[name].request(method, path, json=body)
            status, is_in = response.status_code, response.status_code not in (401, 403, 404)
            is_signed_out = name == "stranger" and name not in allowed and "/signin" not in route
            shown = is_in and bool(re.search(r"owned(?!_by)", response.text))
            if is_in != (name in allowed) or status >= 500 or (is_signed_out and status != 401):
                wrong.append((route, name, status))
            elif (
                status == 404
                and response.json()["error"]["message"] != NOT_FOUND
                and "/schedules/" not in route
            ):
                wrong.append((route, name, response.text))
            elif shown != (name in sees) or ("SECRET" in response.text) != (shown and "/request" in route):
                wrong.append((route, name, "sees it" if shown else "doesn't see it"))
    assert wrong == []


async def test_no_chat_reaches_another_users_question_or_reply(lab, web, provider):
    await lab.serve("agents: {a: {tools: [ask_user]}}")
    provider.queue(call("ask_user", question="SECRET?"))
    provider.respond = lambda request: "Hi"
    turn = await lab.send(user_id="owner", tenant_id=web.tenant, session_id="s")
    question = await lab.approval(turn)
    resume = [{"interruptId": question.id, "status": "resolved", "payload": "Mine"}]
    run = {"threadId": "s", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "Mine"}]}
    linked = [
        {"role": "assistant", "content": f"{web.url}/inbox/{question.id}"},
        {"role": "user", "content": "Mine"},
    ]
    others = [
        await web.caller("neighbour", "approver"),
        await web.caller("owner", "operator", tenant="other"),
    ]

    for http in others:
        assert (await http.post(f"/ag-ui/{lab.name}", json=run | {"resume": resume})).status_code == 404
        form = {"session_id": "s", "key": "k", "message": "Mine", "question": question.id}
        assert (await http.post(f"/chat/{lab.name}", data=form)).status_code == 404
    assert (await others[0].post(f"/ag-ui/{lab.name}", json=run)).status_code == 404
    for http in (*others, await web.caller("shop", "service")):
        chat = {"model": lab.name, "messages": linked, "user": "somebody"}
        assert (
            ok(await http.post("/openai/v1/chat/completions", json=chat))["choices"][0]["message"]["content"]
            == "Hi"
        )
    assert await lab.approval(turn) == question
    assert ["SECRET" in request.text for request in provider.requests[1:]] == [False] * 3
