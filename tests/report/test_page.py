"""The HTML report in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import hlopass
from benchmarks import models
from hlopass.pipeline import overview
from hlopass.report import build_report
from tests.programs import after

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--no-sandbox"] * (os.geteuid() == 0),
]  # fmt: skip

pytestmark = pytest.mark.skipif(BROWSER is None, reason="Chromium is not on the PATH")


def evaluate(report, script, folder):
    """What `script` returns on the page. `all(selector)` lists elements."""
    probe = f"""<script>{{
        const all = (selector) => [...document.querySelectorAll(selector)];
        document.body.dataset.result = JSON.stringify((() => {{ {script} }})());
    }}</script>"""
    (page := folder / "report.html").write_text(report.to_html() + probe)
    command = [BROWSER, *FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r'data-result="([^"]*)"', dom)[1]))


def test_the_table_sorts_and_a_row_shows_its_cause(tmp_path):
    report = build_report(after(models.transformer(1, fsdp=True)))
    script = """
        all("#collectives tbody tr")[1].click();
        const cause = all("#cause")[0].textContent, drawings = all("#detail svg").length;
        all("#collectives th")[0].click();
        return [cause, drawings, all("#collectives tbody td:first-child").map((cell) => cell.textContent)];"""
    cause, drawings, kinds = evaluate(report, script, tmp_path)
    assert (cause, drawings >= 2) == (report.collectives[1].cause, True)
    assert kinds == sorted(row.kind for row in report.collectives)


def test_a_pipeline_is_drawn_and_the_users_text_stays_text(tmp_path):
    attack = "</script><img src=x>"
    text = (Path(__file__).parents[1] / "corpus" / "marked" / "mlp3_skip_named.hlo").read_text()
    module = hlopass.parse_module(text.replace('op_name="layer', f'op_name="{attack}'))
    module.num_partitions = 4
    partitioned = after(module)
    script = """return [all("img").length, all("#stages svg, #timeline svg").length, all("#detail")[0].textContent];"""
    images, drawings, detail = evaluate(build_report(partitioned, pipeline=overview(partitioned)), script, tmp_path)
    assert (images, drawings, attack in detail) == (0, 2, True)
