"""The manual's Python samples run, and its relative links lead somewhere.

The samples of a page share a namespace. Three HTML comments, which readers do not see, steer them:

    <!-- test: skip, and the reason -->     just before a block that cannot run here
    <!-- test: gpu -->                      just before a block that needs a GPU
    <!-- test: setup                        anywhere: code that makes stand-ins for later blocks
    pipe = ...
    -->
"""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

import figures
import workloads
from graphs import any_kernel  # noqa: F401
from hardware import HAS_GPU

ROOT = Path(__file__).parents[1]
PAGES = figures.PAGES

CODE = re.compile(
    r"^<!-- test: setup\n(?P<setup>.*?)^-->"
    r"|(?P<skip>^<!-- test: skip, [^\n]+-->\s*)?(?P<gpu>^<!-- test: gpu -->\s*)?"
    r"^```py(?:thon)?\n(?P<sample>.*?)^```",
    re.DOTALL | re.MULTILINE,
)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r'\]\(([^)\s]+)[^)]*\)|(?:src|href)="([^"]+)"')


def run_samples(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for match in CODE.finditer(text):
        kind = "setup" if match["sample"] is None else "sample"
        source = "\n" * text.count("\n", 0, match.start(kind)) + match[kind]  # the page's lines
        if not HAS_GPU:
            source = source.replace(".cuda()", ".cpu()").replace('"cuda"', '"cpu"')
        code = compile(source, str(page), "exec")
        if not match["skip"] and (HAS_GPU or not match["gpu"]):
            exec(code, namespace)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in map("".join, LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page)))):
        if re.match(r"\w+:", link):
            continue
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            yield link


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if CODE.search(p.read_text(encoding="utf-8"))], ids=lambda p: p.name
)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        run_samples(page)
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("CHANGELOG.md")], ids=lambda page: page.name)
def test_links_resolve(page):
    assert not list(broken_links(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_those_of_the_data(page):
    text = page.read_text(encoding="utf-8")
    assert figures.with_tables(text) == text, "run tools/figures.py"


def test_chart_shows_the_speed_ups_of_the_data(tmp_path):
    figures.draw_chart(tmp_path / "chart.svg")
    drawn, kept = (path.read_text() for path in (tmp_path / "chart.svg", ROOT / "docs/models.svg"))
    labels = re.findall(r">([\d.]+x)<", drawn)
    assert len(labels) == sum("graph" in rows for rows in figures.measured_models().values())
    assert labels == re.findall(r">([\d.]+x)<", kept)


def test_every_workload_has_a_name_that_people_know():
    assert set(figures.MODELS) == set(workloads.WORKLOADS)


def test_figures_leave_gaps_where_measurements_are_missing(tmp_path, monkeypatch):
    header = "workload,side,ms,peak_mib,error,maths_ms,ours_ms,rest_ms,extra,device,torch\n"
    stock, graph = (
        f"{{0}},{cells},,1,1,1,x,NVIDIA H200,2.11.0+cu130\n"
        for cells in ("stock,10,200", "graph,4,100")
    )
    both = stock + graph
    files = {
        "models": both.format("dc-ae") + both.format("sd-vae") + stock.format("wan-vae"),
        "inductor": stock.format("sd-vae"),
        "backend": stock.format("dc-ae"),
        "survey": both.format("first") + stock.format("failed") + both.format("third"),
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.csv").write_text(header + rows)
    monkeypatch.setattr(figures, "DATA", tmp_path)

    names = "model_gains", "model_speed", "model_details", "survey"
    text = figures.with_tables("".join(f"<!-- table: {name} -->\n<!-- end -->" for name in names))
    assert "| Stable Diffusion VAE | Decode 1024x1024 | 2.5x | 50% |\n| DC-AE" in text
    assert "| Stable Diffusion VAE | 10.0 | 2.50 |  |  |  |" in text
    assert "| Stable Diffusion VAE | 75% | 100 |  |\n" in text
    assert "| first | 2.5x | 50% | third | 2.5x | 50% |\n| failed |  |  |  |  |  |" in text
    assert "Measured on an H200 with PyTorch 2.11.0." in text
    assert "FLUX" not in text
    figures.draw_chart(tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count(">2.5x<") == 2


def test_faults_in_a_page_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[a](#a-title) [b](#other) [c](gone.md) [d](page.md) [e](https://example.com)\n"
        "<!-- test: setup\nzero = 0\n-->\n"
        "<!-- test: skip, it needs a download -->\n```python\nundefined\n```\n"
        "```python\none = 1\n```\n```python\none / zero\n```\n"
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
    with pytest.raises(ZeroDivisionError):
        run_samples(page)
