import re
import shlex
from pathlib import Path

import numpy as np
import pandas
import pytest
from shardsage.cli import app
from typer.testing import CliRunner

from tests.graphs import ratings

ROOT = Path(__file__).parent.parent


def follow(page, names):
    """Run a page's `python` and `bash` blocks and save its `yaml`. `sh` blocks need a cloud or a checkout."""
    shown = ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "python" and (module := re.match(r"# (\w+\.py)\n", code)):
            Path(module[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "yaml" and "workdir:" in code:  # the others are excerpts
            Path("job.yaml").write_text(code)
        for line in code.splitlines() if language == "bash" else ():
            program, *arguments = shlex.split(line, comments=True)
            result = CliRunner().invoke(app, arguments)
            assert (Path(program).name, result.exit_code) == ("shardsage", 0), f"{line}\n{result.output}"
            shown += result.stdout
    return shown


@pytest.mark.slow
def test_the_tutorial_runs_and_then_the_other_pages_on_its_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = follow("docs/tutorial.md", names := {})
    ours, *theirs = map(float, re.search(r"\n +recall@20 (.*)", shown)[1].split())
    assert len(theirs) == 4 and ours > max(theirs)
    assert shown.count("Horror") >= 7  # film 0002 and most of its ten neighbours
    assert [film for film, _ in names["stored"]] == [film["id"] for film in names["known"]]
    assert all(title.startswith("Horror") for _, title in names["stored"])
    assert all(int(film["id"]) % 4 == 2 for film in names["newcomer"][:3])
    assert all(int(film) % 4 == 42 % 4 for film in names["nearest"])

    Path("new.csv").write_text("id\n0002\n")
    for page in sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/tutorial.md", ROOT / "docs/payments.md"}):
        follow(page, names)
    best = names["items"]["id"].take(names["index"].search(names["vector"][None], 5)[1][0]).to_pylist()
    assert all(int(film) % 4 == 2 for film in best)  # the new user has seen three horror films


@pytest.mark.slow
def test_the_review_queue_holds_todays_frauds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("docs/payments.md", names := {})
    assert sum(names["fraud"][payment] for payment, *_ in names["queue"]) >= 4
    assert names["during"]["probability"] > 0.5 > 10 * names["before"]["probability"]


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    films, log = ratings()
    titles = np.char.add(films["title"], " (1994)").tolist()
    titles[2] = "Pulp Fiction (1994)"
    pandas.DataFrame({"id": films["id"], "title": titles, "genres": ["A|B", "B", "C", "D"] * 15}).to_csv(
        "films.csv"
    )
    pandas.DataFrame({"user": log["src"], "film": log["dst"]}).to_csv("ratings.csv")
    assert "nearest to film 0002" in follow("README.md", {})


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '..?')}$", path.read_text(), re.I | re.M)
