import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from steadycrew.errors import UsageError
from tests.authoring.pdfs import write_pdf
from tests.support.pse_tasks import CONFIGS, DRAFT, INTERVIEW, QA, REVIEW, issues

SCHEMA = sys.modules["crm.sample"].SCHEMA


class Crm:
    """Stays open, so that every row stays in the write-ahead log. Today is Wednesday 4 March 2026."""

    def __init__(self, connection, path):
        self.connection, self.path = connection, path

    def contact(self, id, name, group="friends"):
        self.connection.execute("INSERT INTO contacts VALUES (?, ?, ?, 30, NULL, NULL)", (id, name, group))

    def record(self, id, day, due=None, note=None):
        row = (id, day, due, note, day)
        self.connection.execute("INSERT INTO contact_records VALUES (?, ?, 'met', ?, ?, ?)", row)

    def chat(self, id, sent_at, content="hello"):
        self.connection.execute("INSERT INTO chat_messages VALUES (?, ?, 'in', ?)", (id, sent_at, content))

    def load(self, task, **inputs):
        data = task.load_data({"db": str(self.path), "today": "2026-03-04", "message": ""} | inputs)
        assert issues(task, data, task.render({"task_data": data})) == []
        return json.loads(json.dumps(data))


@pytest.fixture
def crm(tmp_path):
    path = tmp_path / "my crm#1.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript(f"PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF; {SCHEMA}")
        yield Crm(connection, path)


def counts(data):
    return {finding["check"]: finding["count"] for finding in data["findings"] if finding["count"]}


def test_the_generator_plants_every_defect_on_any_day(tmp_path):
    command = [sys.executable, CONFIGS / "crm/sample.py", tmp_path / "crm.db", "--seed", "5"]
    subprocess.run(command, check=True, capture_output=True)
    data = QA.load_data({"db": str(tmp_path / "crm.db")})
    assert counts(data) == counts(QA.load_data({}))
    assert list(counts(data).values()) == [2, 3, 13, 4, 1, 5, 7, 1, 6, 2, 3, 3, 2]
    assert not data["ok"] and not data["sample"]
    assert b"exists" in subprocess.run(command, capture_output=True).stderr


def test_the_weeks_figures_at_their_edges(crm):
    for id, name in enumerate(["Ann", "Bo", "Cy", "Di", "Ed", "Flo"], 1):
        crm.contact(id, name, "friends" if id < 5 else None)
    crm.record(1, "2026-03-03", "2026-03-11")
    crm.record(1, "2026-01-01", "2026-01-05")
    crm.record(2, "2026-03-02 23:59:00", "2026-03-04")
    crm.record(2, "2026-03-03")
    crm.record(3, "2026-03-01", "2026-03-12")
    crm.record(4, "2026-02-02")
    crm.record(5, "2026-02-01", "2026-03-03")
    crm.record(6, "2026-03-05")
    crm.record(99, "2026-03-04", "2026-03-01")
    crm.chat(1, "2026-03-03 10:00:00")
    data = crm.load(REVIEW)
    assert data["metrics"] == {
        "total_contacts": 6,
        "week_interactions": 3,
        "week_contacts": 2,
        "streak": 3,
        "month_contacts": 3,
        "new_contacts_this_week": 1,
        "chat_messages_total": 1,
        "contact_records_total": 9,
        "active_30d": 4,
        "stale_30d": 1,
        "never_interacted": 1,
        "follow_up_overdue": 1,
        "follow_up_due_7d": 2,
    }
    assert [(row["name"], row["days_since"]) for row in data["stalest"]] == [("Ed", 31)]
    assert [row["name"] for row in data["follow_ups"]] == ["Ed", "Bo", "Ann"]
    assert data["groups"] == {"friends": 4, "ungrouped": 2}


def test_chats_are_dated_in_the_given_zone(crm):
    crm.contact(1, "Ann")
    crm.record(1, "2026-03-03", "2026-03-04")
    crm.chat(1, "2026-03-01 16:00:00")
    assert counts(crm.load(QA)) == {"records_far_from_chats": 1}
    assert counts(crm.load(QA, timezone="Asia/Shanghai")) == {}
    (candidate,) = crm.load(DRAFT, timezone="Asia/Shanghai")["candidates"]
    assert candidate["messages"][0]["sent_at"] == "2026-03-02 00:00"
    crm.chat(1, "2026-03-05T02:00:00Z")
    assert counts(crm.load(QA))["future_dates"] == 1
    assert crm.load(QA, timezone="America/New_York")["ok"]


def test_a_candidate_has_the_last_ten_messages_whatever_their_time_format(crm):
    crm.contact(1, "Ann")
    crm.record(1, "2026-03-01", "2026-03-02", "Return the ladder")
    crm.chat(1, 1772445600, "newest")
    for hour in range(12):
        crm.chat(1, f"2026-03-01T{hour:02}:00:00", f"at {hour}")
    crm.chat(1, "yesterday")
    (candidate,) = crm.load(DRAFT)["candidates"]
    assert [m["content"] for m in candidate["messages"]] == [f"at {n}" for n in range(3, 12)] + ["newest"]
    assert (candidate["days_overdue"], candidate["note"]) == (2, "Return the ladder")
    assert counts(crm.load(QA)) == {"unreadable_dates": 1}


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("task", [QA, REVIEW, DRAFT])
def test_an_empty_crm_and_awkward_names_and_notes_give_passing_reports(crm, task, language):
    crm.load(task, language=language)
    names = [
        "Ann",
        "Ann",
        "Ann Lee",
        None,
        "13",
        "A | B",
        "*Star*",
        "王明",
        "王明华",
        "May",
        "🙂",
        "Bo (work), 2",
    ]
    notes = ["Ask Ann Lee for 3 days off", "5", "Due 2026-01-01 | call Zed Other", "a\nb", "streak: 99", "Bo"]
    for id, name in enumerate(names):
        crm.contact(id, name, ["2020", "active", "Class of 99", "家人"][id % 4])
        crm.record(id, f"2026-01-{id + 1:02}", f"2026-03-{id % 9 + 1:02}", notes[id % 6])
        crm.chat(id, "2026-01-01 10:00:00", "Hi Zed Other, see 王明 in 4 days?\n## 2026-05-05")
    crm.load(task, language=language)


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("task", [REVIEW, DRAFT], ids=["review", "draft"])
def test_a_report_says_that_it_left_out_dates_which_it_could_not_read(crm, task, language):
    crm.contact(1, "Ann")
    crm.record(1, "2026-03-01", "2026-03-02")
    crm.record(1, "2026-03-02", "03/04/2026")
    report = task.render({"task_data": crm.load(task, language=language)})
    assert "`contact_records.follow_up_date`" in report.splitlines()[0]


def test_the_limit_says_how_many_were_left_out():
    data = DRAFT.load_data({"limit": 2})
    assert (len(data["candidates"]), data["left_out"]) == (2, 3)


@pytest.mark.parametrize("task", [QA, REVIEW, DRAFT])
@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"db": "missing.db"}, "no database at"),
        ({"db": "text.db"}, "not a database"),
        ({"db": "other.db"}, "lacks contacts.group, .*chat_messages"),
        ({"db": ""}, "is empty"),
        ({"bd": "crm.db"}, 'no input "bd"'),
        ({"timezone": "Mars/Base"}, "IANA"),
        ({"today": 3}, "YYYY-MM-DD"),
        ({"language": "xx"}, "en or zh"),
    ],
)
def test_bad_input_is_explained(task, inputs, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.db").write_text("not SQLite " * 20)
    with closing(sqlite3.connect("other.db")) as connection:
        connection.executescript("PRAGMA synchronous=OFF; CREATE TABLE contacts(id, name)")
    with pytest.raises(UsageError, match=message):
        task.load_data(inputs)
    assert not (tmp_path / "missing.db").exists()


def test_findings_can_come_from_a_crms_api():
    finding = {"check": "bad_phone", "severity": "High", "count": 4, "samples": [{"contact_id": 7}]}
    pages = {"/api/qa/report": json.dumps({"summary": {"high": 1}, "findings": [finding]})}
    pages["/html/api/qa/report"] = "<html>"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in pages else 404)
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            data = QA.load_data({"url": url})
            assert data == QA.load_data({"url": f"{url}/api/qa/report"})
            for address, message in [
                (f"{url}/html", "not send a QA report"),
                (f"{url}/x", "404"),
                ("crm", "http"),
            ]:
                with pytest.raises(UsageError, match=message):
                    QA.load_data({"url": address})
        finally:
            server.shutdown()
    assert counts(data) == {"bad_phone": 4} and not data["ok"] and not data["sample"]
    assert issues(QA, data, QA.render({"task_data": data})) == []
    assert issues(QA, data, "Bad phone: 7")


@pytest.mark.parametrize(
    "text, topics",
    [
        (
            "We go far with Redis, Node.js, C++ and C#. Start in Spring 2026.",
            {"Redis", "Node.js", "C++", "C#"},
        ),
        ("## Skills\n- Tools: Figma, Sketch\n- Git\n\n## Hobbies\n- Chess", {"Figma", "Sketch", "Git"}),
        ("熟悉Java和MySQL，有高并发经验。", {"Java", "MySQL", "高并发"}),
        ("# Nurse\n- Wound care\n- Triage (adults, children).", {"Wound care", "Triage (adults, children)"}),
    ],
)
def test_topics_come_from_a_document(tmp_path, text, topics):
    (tmp_path / "jd.md").write_text(text, encoding="utf-16")
    data = INTERVIEW.load_data({"jd": str(tmp_path / "jd.md")})
    assert set(data["topics"]) == topics
    assert issues(INTERVIEW, data, INTERVIEW.render({"task_data": data})) == []


def test_topics_come_from_a_subject_a_message_or_the_user():
    assert {"Hooks", "Generators"} <= set(INTERVIEW.load_data({"subject": "react-python"})["topics"])
    assert "Elixir testing" in INTERVIEW.load_data({"subject": "Elixir"})["topics"]
    assert "Ownership" in INTERVIEW.load_data({"message": "Questions on Rust, please"})["topics"]
    assert INTERVIEW.load_data({"topics": "CI/CD, Git"})["topics"] == ["CI/CD", "Git"]


def test_a_pdf_is_read(tmp_path):
    write_pdf(tmp_path / "cv.pdf", "Ada Sample. Kafka, Python and more Kafka.")
    assert INTERVIEW.load_data({"resume": str(tmp_path / "cv.pdf")})["topics"] == ["Kafka", "Python"]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_text(" \n"), "is empty"),
        (lambda path: path.write_text("Nothing to go on."), "No topics"),
        (lambda path: path.write_bytes(b"PK\x03\x04"), "Word file"),
        (lambda path: path.write_bytes(b"%PDF-1.7 cut"), "can't be read as a PDF"),
        (write_pdf, "OCR"),
        (lambda path: write_pdf(path, "Python", password="made-up"), "password"),
    ],
)
def test_an_unusable_document_is_explained(tmp_path, make, message):
    make(tmp_path / "cv")
    with pytest.raises(UsageError, match=message):
        INTERVIEW.load_data({"resume": str(tmp_path / "cv")})
