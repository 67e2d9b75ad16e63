"""The built-in tool search_documents."""

import gc
import os
import re
import shutil
import threading
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.tools import ToolException
from structlog.testing import capture_logs

from steadycrew import load_crew
from steadycrew.authoring.builtin_tools import builtin_tool
from steadycrew.authoring.builtin_tools.documents import index, library
from steadycrew.core.settings.builtin_tools import BuiltinSettings
from steadycrew.errors import CrewError
from tests.authoring.pdfs import write_pdf
from tests.support.docs import example
from tests.support.provider import call, say


class Shelf:
    def __init__(self, crew):
        self.crew, self.folder = crew, crew / "documents"
        self.folder.mkdir()
        self.open()

    def open(self, **settings):
        self.tool = builtin_tool("search_documents", BuiltinSettings(**settings), self.crew)

    def write(self, files):
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def search(self, query):
        return self.tool.invoke({"query": query})

    def files(self, query):
        return re.findall(r"^\[(.*?)\]", self.search(query), re.M)

    def wait_for(self, query, files):
        deadline = time.monotonic() + 20
        while self.files(query) != files:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def shelf(tmp_path):
    shelf = Shelf(tmp_path)
    yield shelf
    del shelf.tool


async def test_the_manuals_example(lab, provider):
    files = {"handbook/money/travel.md": example("documents.md", "document")}
    await lab.serve(example("documents.md", "crew"), files, base_url=provider.url)
    provider.queue(call("search_documents", query="How much is repaid for a meal?"), say("40 euros"))
    assert (await lab.run()).output == "40 euros"
    assert example("documents.md", "result").strip() in provider.requests[1].text


def test_a_missing_folder_stops_the_crew_from_loading(tmp_path):
    (tmp_path / "crew.yaml").write_text("model: scripted\nagents:\n  a: {tools: [search_documents]}")
    with pytest.raises(CrewError, match=r"crew.yaml:3: .*no folder .*documents\. Create it"):
        load_crew(tmp_path)


def test_a_question_finds_first_the_passage_with_its_most_telling_words(shelf):
    shelf.write({f"{n}.md": f"The company has an office in town {n}." for n in range(20)})
    shelf.write({"late.md": "A late invoice costs a fee.", "fees.txt": "Parking fees.", "it.md": "Ask IT."})
    assert shelf.files("What is the company's fee for late invoices?") == ["late.md", "fees.txt"]
    assert shelf.search("What is the zebra?") == "Nothing matches."
    assert shelf.files("Where is IT?") == ["it.md"]
    assert len(shelf.files("office")) == 5


def test_words_that_are_too_common_to_pick_candidates_still_rank_them(shelf, monkeypatch):
    monkeypatch.setattr(index, "_MOST_MATCHES", 30)
    shelf.write({f"{n}.txt": f"invoice payment {'due' if n % 3 else 'open'} filler" for n in range(90)})
    shelf.write({"x.txt": "rare other words here", "y.txt": "rare due words here", "z.txt": "invoice " * 4})
    assert shelf.files("rare due")[:2] == ["y.txt", "x.txt"]
    assert shelf.files("invoice")[0] == "z.txt"


WRITINGS = {
    "zh": ("所有发票必须在三十天内缴税并报销。", ["发票", "税", "发票什么时候报销？", "税怎么算"]),
    "ja": (
        "請求書はメール。ねこのドア。",
        ["請求書", "メール", "ﾒｰﾙ", "ねこ", "ドア", "請求書はどこ"],
    ),
    "th": ("พนักงานต้องส่งใบเสร็จค่ายาภายในสามสิบวัน", ["ใบเสร็จ", "ยา", "ส่งใบเสร็จเมื่อไร"]),
    "ko": ("송장은 월말까지 돈을 보내야 합니다.", ["송장", "송장을", "돈", "돈이"]),
    "ar": ("يجب دفع الفَاتُورَة إلى المورد", ["الفاتورة", "فاتورة", "مورد"]),
    "he": ("יש לשלם את הַחֶשְׁבּוֹנִית בזמן", ["החשבונית", "חשבונית", "לחשבונית"]),
    "hi": ("किताब का भुगतान करें।", ["भुगतान", "किताब"]),
    "ru": ("Оплата договоров поставщика", ["ДОГОВОР", "поставщик"]),
    "fr": (unicodedata.normalize("NFD", "L'échéance du café"), ["échéance", "ECHEANCE", "Café"]),
    "de": ("Die Straße zur Ver\u00adwaltung", ["STRASSE", "Verwaltung"]),
    "pdf": ("The ﬁnal reim-\nbursement 折\n扣", ["final", "reimbursement", "折扣"]),
    "code": ("Set max_rows for INV-1042.", ["max_rows", "rows", "inv-1042", "1042"]),
}


def test_every_script_is_searched(shelf):
    shelf.write({f"{name}.txt": text for name, (text, _) in WRITINGS.items()})
    wanted = {query: [f"{name}.txt"] for name, (_, queries) in WRITINGS.items() for query in queries}
    assert {query: shelf.files(query) for query in wanted} == wanted
    assert shelf.files("कातिब") == []


def test_a_query_is_never_syntax(shelf):
    shelf.write({"a.md": "Refunds take a week."})
    for query in ['"refund', "NOT refund", "-refund*", "file:refund", "NEAR(refund", "refund\0\ud800^2"]:
        assert shelf.files(query) == ["a.md"], query
    assert shelf.files(" ".join(f"w{n}" for n in range(5000)) + " week") == ["a.md"]
    assert shelf.search("*?") == "Nothing matches."
    with pytest.raises(ToolException, match="query is empty"):
        shelf.search(" ")


def test_a_passage_names_its_headings_or_its_page(shelf):
    guide = "---\ntitle: Front\n---\nGuide\n=====\n## Setup\n```\n# comment\n```\n"
    guide += "## Lonely\n##\u00a0Use\nRun."
    shelf.write({"guide.md": guide, "deep/er/Holidays.TXT": "Ten days."})
    write_pdf(shelf.folder / "terms.PDF", "Delivery is free.", "", "Interest is high.")
    assert shelf.search("comment") == "[guide.md] Guide > Setup\n> ```\n> # comment\n> ```"
    assert shelf.search("use") == "[guide.md] Guide > Use\n> Run."
    assert shelf.search("lonely") == "[guide.md] Guide > Lonely\n> Lonely"
    assert shelf.search("front") == "[guide.md]\n> ---\n> title: Front\n> ---"
    assert shelf.search("interest") == "[terms.PDF] page 3\n> Interest is high."
    assert shelf.search("holiday") == "[deep/er/Holidays.TXT]\n> Ten days."


def test_a_long_document_gives_a_short_passage_and_loses_no_word(shelf):
    shelf.write({"a.txt": " ".join(f"Item{n} is here." for n in range(500)), "b.txt": "字" * 999 + "发票"})
    for word in ("Item0", "Item250", "Item499", "发票"):
        assert word in (found := shelf.search(word)) and len(found) < 1100
    shelf.open(max_output_bytes=20)
    assert shelf.search("发票") == "[b.txt]\n> 字字字\n\nThe passages were cut at 20 bytes."


def test_unreadable_files_are_named_and_the_rest_are_searched(shelf):
    shelf.open(max_document_bytes=5000)
    shelf.write({"good.md": "Refunds.", "empty.md": "", "a.png": b"\0", "old.txt": "café".encode("cp1252")})
    shelf.write({"cut.pdf": b"%PDF-1.7", "huge.md": "refund " * 1000, "word.docx": b"PK"})
    write_pdf(shelf.folder / "scan.pdf")
    write_pdf(shelf.folder / "locked.pdf", "Refunds", password="made-up")
    os.mkfifo(shelf.folder / "pipe.txt")
    with capture_logs() as logs:
        passages, problems = shelf.search("refund").split("\n\nNot searched:\n")
    assert passages == "[good.md]\n> Refunds."
    causes = [
        "cut.pdf: can't be read as a PDF",
        "huge.md: is larger than 5,000 bytes",
        "locked.pdf: needs a password",
        "old.txt:1: byte 0xe9 is not valid UTF-8",
        "pipe.txt: is a pipe",
        "scan.pdf: has no text",
        "word.docx: is not Markdown, text or PDF",
    ]
    assert all(cause in line for cause, line in zip(causes, problems.splitlines(), strict=True))
    assert sum(entry.get("folder") == str(shelf.folder) for entry in logs) == len(causes)
    (shelf.folder / "old.txt").unlink()
    shelf.write({"old.txt": "café", **{f"{n}.xlsx": "" for n in range(6)}})
    assert shelf.files("cafe") == ["old.txt"]
    assert shelf.search("cafe").endswith("- 2 more, which the worker's log names.")


def test_hidden_files_and_what_lies_outside_are_left_out(shelf):
    shelf.write({"a.md": "secret", ".env": "secret", ".git/b.md": "secret", "../out/c.md": "secret"})
    links = {"c.md": "../out/c.md", "out": "../out", "env.md": ".env", "same.md": "a.md", "loop": "."}
    for name, target in links.items():
        (shelf.folder / name).symlink_to(target)
    assert shelf.files("secret") == ["a.md"]
    assert re.findall(r"- (\S+): is a link", shelf.search("secret")) == ["c.md", "env.md", "out"]


def test_a_kubernetes_volume_is_searched(shelf):
    shelf.write({"..2030_01/a.md": "puffin", "..2030_01/more/b.md": "puffin"})
    for name, target in {"..data": "..2030_01", "a.md": "..data/a.md", "more": "..data/more"}.items():
        (shelf.folder / name).symlink_to(target)
    assert sorted(shelf.files("puffin")) == ["a.md", "more/b.md"]


def test_changes_are_noticed_and_old_text_is_never_quoted(shelf):
    assert shelf.search("puffin") == "Nothing matches.\n\nThe folder has no document that can be searched."
    shelf.write({"birds/a.md": "puffin one"})
    shelf.wait_for("puffin", ["birds/a.md"])
    shelf.write({"birds/a.md": "puffin three"})
    assert shelf.search("puffin") == "[birds/a.md]\n> puffin three"
    shelf.write({"birds/a.md": "gannet three"})
    shelf.wait_for("gannet", ["birds/a.md"])
    (shelf.folder / "birds").rename(shelf.folder / "sea")
    assert shelf.files("gannet") == ["sea/a.md"]
    shutil.rmtree(shelf.folder)
    with pytest.raises(ToolException, match="has no folder"):
        shelf.search("gannet")
    shelf.write({"b.md": "gannet"})
    assert shelf.files("gannet") == ["b.md"]


def test_a_search_neither_lists_the_folder_nor_writes_to_disk(shelf, monkeypatch):
    monkeypatch.setattr(library, "_POLL_SECONDS", 60)
    shelf.write({"a.md": "puffin"})
    assert shelf.files("puffin") == ["a.md"]
    assert sorted(path.name for path in shelf.crew.rglob("*")) == ["a.md", "documents"]
    monkeypatch.setattr(library, "list_folder", None)
    assert shelf.files("puffin") == ["a.md"] and shelf.search("zebra") == "Nothing matches."


def test_a_slow_first_index_answers_with_what_it_has_and_goes_on(shelf, monkeypatch):
    may_go_on, passages_of = threading.Event(), library.passages_of

    def held(name, data):
        assert name != "slow.md" or may_go_on.wait(30)
        return passages_of(name, data)

    monkeypatch.setattr(library, "passages_of", held)
    monkeypatch.setattr(library, "_BATCH_BYTES", 10)
    shelf.open(index_wait_seconds=0.05)
    shelf.write({"quick.md": "puffin", "slow.md": "puffin and gannet"})
    shelf.wait_for("puffin", ["quick.md"])
    assert "still being read" in shelf.search("gannet")
    may_go_on.set()
    shelf.wait_for("gannet", ["slow.md"])


def test_threads_search_while_files_change(shelf):
    shelf.write({"steady.md": "puffin"})

    def work(number):
        shelf.write({f"{number % 4}.md": f"gannet {number}"})
        return shelf.files("puffin")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(40))) == [["steady.md"]] * 40


def test_the_thread_ends_with_its_tool(shelf):
    before = set(threading.enumerate())
    shelf.search("puffin")
    (thread,) = [one for one in set(threading.enumerate()) - before if one.name == "documents"]
    shelf.open()
    gc.collect()
    thread.join(20)
    assert not thread.is_alive()
