"""The report, in a real browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shardsage
from playwright.sync_api import sync_playwright

from tests.graphs import make_job

MARKUP = "</svg><script>document.title='run'</script><img src=x> & {{ 7*7 }}"

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not shutil.which("chromium"), reason="needs Chromium"
)


def test_the_report_shows_the_run_loads_nothing_and_keeps_text_as_text(tmp_path, tables):
    labels = np.array([MARKUP, "b", "c"])[tables[0]["label"]]
    job = make_job(tmp_path, tables[0] | {"label": labels, "title": [MARKUP] * 300}, tables[1])
    result = shardsage.run(job, {"nodes.node.display": "title"})
    url, requested = Path(result["evaluate"]["report"]).as_uri(), []
    quiet = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.goto(url)
        text, captions = page.inner_text("body"), page.locator("figcaption").all_inner_texts()
        assert (requested, page.locator("script, img").count()) == ([url], 0)
        assert page.locator("figure").last.locator("circle").count() == 300
        assert all(chart.bounding_box()["height"] > 200 for chart in page.locator("svg").all())
        assert page.locator("ol li").count() == 30
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert captions[:4] == ["Precision by recall, test split", "Loss", "Validation accuracy", "Nodes by degree"]
    assert f"predicted {MARKUP}" in text and f"{MARKUP} (" in text
    assert f"{result['evaluate']['test']['accuracy']:.4f}" in text and "features only" in text
    assert "trees with neighbors" in text and "nodes.node.x" in text.partition("is shuffled")[2]
    assert all(stage in text.partition("Time by stage")[2] for stage in result)
