"""The samples read a user's file whole, or refuse it and name the cause."""

import runpy
import shutil

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError, UsageError
from tests.support.lab import ROOT

CONFIGS = ROOT / "configs"
read_csv = runpy.run_path(str(CONFIGS / "ticket-triage/tickets.py"))["read_csv"]
TICKETS = [{"id": "T-1", "text": "Hello, I paid twice"}, {"id": "T-2", "text": 'Café "Nord" is down'}]
CLEAN = 'id,text\nT-1,"Hello, I paid twice"\nT-2,"Café ""Nord"" is down"\n'
BARE = 'id|text\nT-1|Hello, I paid twice\nT-2|Café "Nord" is down\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        BARE.encode(),
        f"```csv\n{CLEAN}```\n".encode(),
        BARE.replace("|", ",").encode(),
        ("sep=;\n" + BARE.replace("|", ";")).encode(),
        BARE.replace("|", "\t").encode("utf-16"),
        ("Tickets of March,,\n\n" + CLEAN.replace("\n", ",\n") + ",,\n").encode(),
        CLEAN.replace("id,text", " ID , Text ").replace(',"', ', "').encode(),
        CLEAN.replace("T-2", "\nid,text\nT-2").encode(),
    ],
)
def test_an_untidy_csv_gives_the_same_tickets(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    assert read_csv(tmp_path / "t.csv", "text") == TICKETS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'id,text\nT-1,"It crashes\nT-2,No login\n', "line 2 .* a quote that isn't closed"),
        (b'id,text\nT-1,"It crashes\nT-2,"No login"\n', "line 2 .* a quote that isn't closed"),
        (b'id,text,team\nT-1,"Two\nlines",web\nT-2,Hello, I paid,web\n', "line 4 has more cells"),
        (b"id,text\nT-1,It crashes\nand loses my work\n", "line 3 ends before"),
        (b"id;body\nT-1;Hello\n", 'no column "text". Its first line has: id, body'),
        (b"id,text,priority\n1,Hello, I was charged twice,\n", "line 2 has more cells"),
        (b"id,text,notes\n1,Hello, I paid twice\n2,No login\n", "line 2, the text seems to go on"),
        (b"text,id\nHello, refund me,\n", "line 2 has more cells"),
        (b"id,body,type\n1,Charged twice,text\n2,Refund me,text\n", "line 1 looks like the header"),
        (b"body\nHello\ntext\nRefund me\n", 'line 1 looks like the header, but "text" is on line 3'),
        (b"text,Text\na,b\n", "two columns"),
        (CLEAN.encode("cp1252"), "t.csv:3: .* Save it as UTF-8"),
        (b"PK\x03\x04\x00", "a workbook"),
        (b"", "has: nothing"),
    ],
)
def test_a_csv_that_could_be_misread_is_refused_by_its_cause(tmp_path, data, cause):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_csv(tmp_path / "t.csv", "text")


async def test_the_digest_counts_tickets_that_have_no_text(lab, tmp_path):
    (tmp_path / "t.csv").write_text("id;text\nT-1;The PDF export crashes, again\nT-2;\n")
    shutil.copytree(CONFIGS / "ticket-triage", lab.folder)
    await lab.serve(scripted=True)
    turn = await lab.run("Triage", input={"file": str(tmp_path / "t.csv")})
    assert (turn.data["counts"], turn.data["empty"]) == ({"bug": 1}, 1)
    assert turn.output.endswith("Tickets with no text, which were left out: 1.")


def test_research_reports_every_passage_of_every_document(tmp_path):
    folder = shutil.copytree(CONFIGS / "research", tmp_path / "research") / "documents"
    (folder / "more").mkdir()
    (folder / "a [1].md").write_bytes("# Pay\r\nWages rise.\r\n \r\n#1 is rent.".encode("utf-8-sig"))
    (folder / "more/b.TXT").write_text("预算每天午夜重置", encoding="utf-16")
    (folder / "c.pdf").write_bytes(b"%PDF\0")
    found = load_crew(folder.parent).tools["search_documents"].invoke({"query": "wages 预算什么时候重置"})
    assert "c.pdf: can't be read as a PDF" in found
    tools = runpy.run_path(str(folder.parent / "tools.py"))
    report = tools["compose_report"]("Title", found)
    assert sorted(report.splitlines()[2:]) == [
        "- #1 is rent. [a [1].md]",
        "- Wages rise. [a [1].md]",
        "- 预算每天午夜重置 [more/b.TXT]",
    ]
    assert tools["review_text"](report).startswith("Passed")


def test_a_recipe_with_a_misspelt_allergen_stops_the_kitchen_from_loading(tmp_path):
    recipes = shutil.copytree(CONFIGS / "kitchen", tmp_path / "kitchen") / "recipes.json"
    recipes.write_text(recipes.read_text().replace('"peanuts"', '"Peanut"'), encoding="utf-8-sig")
    with pytest.raises(CrewError, match=r"chicken satay\.allergens"):
        load_crew(recipes.parent)
