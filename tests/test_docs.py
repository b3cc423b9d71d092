import re
import shlex
from pathlib import Path

import pytest
from shardsage.cli import app
from typer.testing import CliRunner

ROOT = Path(__file__).parent.parent


def test_the_tutorial_runs(tmp_path, monkeypatch, inline):
    monkeypatch.chdir(tmp_path)
    names, shown = {}, ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            Path("job.yaml").write_text(code)
        else:
            for line in code.splitlines():
                result = CliRunner().invoke(app, shlex.split(line)[1:])
                assert result.exit_code == 0, result.output
                shown += result.stdout
    assert shown.count("Horror") == 11  # film 0002 and its ten neighbours
    assert names["stored"] == names["computed"]
    assert all(title.startswith("Horror") for (title,) in names["stored"])
    assert all(int(film) % 4 == 42 % 4 for film in names["nearest"])


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '.')}$", path.read_text(), re.I | re.M)
