"""A hook for MkDocs, which adds the README as the first page, the changelog and the examples."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
EXAMPLES = "digits.py", "qlora.py", "cpp/main.cpp", "cpp/Makefile"


def on_files(files: Files, config: Any) -> Files:
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    changes = (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "CHANGELOG.md", content=changes))
    for name in EXAMPLES:
        source = str(ROOT / "examples" / name)
        # A browser shows a text file, where it would only download a program.
        files.append(File.generated(config, f"examples/{name}.txt", abs_src_path=source))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Points links to the examples at their copies, which are one folder nearer."""
    for name in EXAMPLES:
        markdown = markdown.replace(f"../examples/{name})", f"examples/{name}.txt)")
    return markdown
