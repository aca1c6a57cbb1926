"""Gathers the site's pages in build/pages: docs/, the README, the changelog and the examples."""

import re
import shutil
from pathlib import Path

PAGES = Path("build", "pages")
LINK_TO_EXAMPLE = re.compile(r"\.\./(examples/[\w/.]+)\)")


def link_to_copy(link: re.Match[str]) -> str:
    """A browser shows a text file, where it would only download a program."""
    copy = PAGES / f"{link[1]}.txt"
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(link[1], copy)
    return f"{link[1]}.txt)"


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree("docs", PAGES)
    for page in list(PAGES.rglob("*.md")):
        page.write_text(LINK_TO_EXAMPLE.sub(link_to_copy, page.read_text()))
    for source, name in ("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md"):
        (PAGES / name).write_text(Path(source).read_text().replace("](docs/", "]("))
