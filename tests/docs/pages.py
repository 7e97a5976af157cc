"""Finds the manual's pages, and their code blocks and links."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
]
_FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """The language and the code of each fenced block, also of one that is indented in a list."""
    return [
        (language, re.sub(f"(?m)^{indent}", "", code))
        for indent, language, code in _FENCE.findall(text(page))
    ]


def commands(code):
    """A shell block's lines, with continued ones joined."""
    return [line for line in code.replace("\\\n", " ").splitlines() if line.strip()]


def prose(page):
    return _FENCE.sub("", text(page))


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def anchors(page):
    """What a git host makes of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name}-{n}" if n else name for name, n in zip(names, repeats, strict=True)]
