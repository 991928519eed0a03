"""The manual's links lead somewhere, and the README leads to every page."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").rglob("*.md"))


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub names them."""
    tokens = blocks(page)
    titles = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link or picture inside the repository."""
    for token in (child for block in blocks(page) for child in block.children or ()):
        address = token.attrs.get("href") or token.attrs.get("src")
        if address and "://" not in address:
            path, _, anchor = address.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading #{anchor}"


def test_the_readme_lists_every_page():
    assert PAGES and set(PAGES) <= {target for target, _ in links(README)}


def test_nothing_tells_users_to_install_tflgpu_by_name():
    """No package index has the project, so pip would find nothing or a stranger's package."""
    by_name = re.compile(
        r"""tflgpu\[|\b(?:pipx?3? install|uv (?:add|tool install)|uvx)(?: +-\S+)* +['"]?tflgpu\b"""
    )
    sources = [path for top in ("flows", "kernels", "tflgpu_core") for path in (ROOT / top).rglob("*.py")]
    others = [README, *ROOT.glob("configs/*"), *ROOT.glob("flows/**/*.html"), ROOT / "Makefile"]
    assert not [path for path in (*PAGES, *sources, *others) if by_name.search(path.read_text("utf-8"))]


def test_each_page_that_the_source_names_exists():
    tops = ("benchmarks", "configs", "flows", "kernels", "tests", "tflgpu_core")
    files = [path for top in tops for kind in ("py", "toml") for path in (ROOT / top).rglob(f"*.{kind}")]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named and not [name for name in named if not (ROOT / name).exists()]
