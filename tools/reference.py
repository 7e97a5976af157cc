"""Writes docs/api from the docstrings: `python -m tools.reference`."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import tf_flowext

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "api"
_NOTE = "<!-- `make reference` writes this from the docstrings. -->"
_SECTION = re.compile(r"^([A-Z][a-z]+):\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE)
_PROPERTIES = (property, functools.cached_property)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A public name, such as `flow.nn.relu`."""

    module: ModuleType
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.module, self.name)

    @property
    def title(self) -> str:
        return f"{_title(self.module)}.{self.name}"

    @property
    def link(self) -> str:
        # Anchors have no case. A git host numbers the second of `Resize` and `resize`.
        earlier = [x for x in self.module.__all__ if x.lower() == self.name.lower()].index(
            self.name
        )
        anchor = self.title.replace(".", "").lower() + (f"-{earlier}" if earlier else "")
        return f"{_file(self.module)}#{anchor}"


def namespaces(package: ModuleType = tf_flowext) -> Iterator[ModuleType]:
    """The package and each public module under it."""
    yield package
    for child in pkgutil.iter_modules(vars(package).get("__path__", [])):
        if not child.name.startswith("_"):
            yield from namespaces(importlib.import_module(f"{package.__name__}.{child.name}"))


def entries(module: ModuleType) -> list[Entry]:
    """Its functions, classes and constants."""
    found = [Entry(module, name) for name in sorted(module.__all__, key=str.lower)]
    return [entry for entry in found if not inspect.ismodule(entry.value)]


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("tf_flowext")]


def members(kind: type) -> dict[str, str | None]:
    """The docstring of each public method and property that this package gives a class."""
    found: dict[str, str | None] = {}
    for base in _own_bases(kind):
        for name, member in vars(base).items():
            is_code = inspect.isfunction(member) or isinstance(
                member, (*_PROPERTIES, classmethod, staticmethod)
            )
            is_borrowed = str(getattr(member, "__module__", "")).startswith("tensorflow")
            if is_code and not is_borrowed and not name.startswith("_"):
                found[name] = found.get(name) or member.__doc__
    return found


def _title(module: ModuleType) -> str:
    return module.__name__.replace("tf_flowext", "flow")


def _file(module: ModuleType) -> str:
    """A namespace shares the page of the one that holds it."""
    return f"{[*module.__name__.split('.'), 'flow'][1]}.md"


def _call(name: str, function: Any) -> str:
    """How to call it. Annotations are left to editors: their text varies with the versions."""
    words: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        word = str(each.replace(annotation=each.empty, default=each.empty))
        if each.default is not each.empty:
            default = getattr(each.default, "__name__", None) or repr(each.default)
            word += f"={default.replace('<factory>', '...')}"
        if word not in ("self", "cls", "_cls"):
            words.append(word)
    return f"{name}({', '.join(words)})"


def _section(match: re.Match[str]) -> str:
    heading, body = match[1], textwrap.dedent(match[2]).strip()
    if body.startswith(">>>"):
        return f"```pycon\n{body}\n```\n\n"
    if heading in ("Args", "Attributes", "Raises"):
        items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
        label = "" if heading == "Args" else f"{heading}:\n\n"
        return label + re.sub(r"\n +", " ", items) + "\n\n"
    return f"{heading}: {body}\n\n"


def markdown(docstring: str | None) -> str:
    """A docstring, with its Google-style sections as lists and code blocks."""
    return _SECTION.sub(_section, inspect.cleandoc(docstring or "")).strip()


def _class(name: str, kind: type) -> Iterator[str]:
    bases = _own_bases(kind)
    hooks = [hook for base in bases for hook in ("__init__", "__new__") if hook in vars(base)]
    call = _call(name, getattr(kind, hooks[0])) if hooks else name
    yield f"`class {call}`"
    yield markdown(kind.__doc__)
    # A private base describes the arguments that its subclasses pass on to it.
    shared = [base.__doc__ for base in bases[1:] if "Args:" in (base.__doc__ or "")]
    if shared and "Args:" not in (kind.__doc__ or ""):
        yield markdown(shared[0])
    for member, docstring in members(kind).items():
        if docstring:
            is_property = isinstance(inspect.getattr_static(kind, member), _PROPERTIES)
            head = member if is_property else _call(member, getattr(kind, member))
            yield f"- `{head}`: {textwrap.indent(markdown(docstring), '  ').lstrip()}"


def _entry(entry: Entry, home: Entry) -> Iterator[str]:
    value = entry.value
    yield f"### `{entry.title}`"
    if entry != home:
        yield f"The same as [`{home.title}`]({home.link})."
    elif inspect.isclass(value):
        yield from _class(entry.name, value)
    else:
        yield f"`{_call(entry.name, value)}`"
        yield markdown(value.__doc__)


def pages() -> dict[str, str]:
    """The text of each file."""
    modules = list(namespaces())
    homes: dict[int, Entry] = {}
    # What has several names is described under the one that its source gives it, if that is public.
    everything = [entry for module in modules for entry in entries(module)]
    for entry in sorted(everything, key=lambda x: x.name != getattr(x.value, "__name__", None)):
        homes.setdefault(id(entry.value), entry)

    index = ["| Namespace | Holds |", "|---|---|"]
    parts: dict[str, list[str]] = {}
    for module in modules:
        page, summary = parts.setdefault(_file(module), [_NOTE]), markdown(module.__doc__)
        if len(page) == 1:
            first_line = summary.partition("\n")[0]
            index.append(f"| [`{_title(module)}`]({_file(module)}) | {first_line} |")
        page += [f"{'#' if len(page) == 1 else '##'} `{_title(module)}`", summary]
        code = [entry for entry in entries(module) if callable(entry.value)]
        if len(code) > 5:
            page.append(", ".join(f"[`{entry.name}`]({entry.link})" for entry in code))
        if constants := [entry.name for entry in entries(module) if entry not in code]:
            page.append(f"Constants: {', '.join(f'`{name}`' for name in constants)}.")
        for entry in code:
            page += _entry(entry, homes[id(entry.value)])
    opening = "`flow` is `import tf_flowext as flow`."
    parts["README.md"] = [_NOTE, "# API reference", opening, "\n".join(index)]
    return {name: "\n\n".join(page) + "\n" for name, page in parts.items()}


def main() -> None:
    """Replaces the pages."""
    written = pages()
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in written.items():
        (FOLDER / name).write_text(text, encoding="utf-8")
    print(f"wrote {len(written)} pages to {FOLDER}")


if __name__ == "__main__":
    main()
