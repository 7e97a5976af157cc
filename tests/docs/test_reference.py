"""The API reference is complete and current."""

import inspect

from tools import reference


def test_it_is_what_the_docstrings_give():
    stored = {path.name: path.read_text(encoding="utf-8") for path in reference.FOLDER.iterdir()}
    assert stored == reference.pages(), "run `make reference`"


def test_each_name_links_to_an_anchor_of_its_own():
    links = [x.link for module in reference.namespaces() for x in reference.entries(module)]
    assert len(links) == len(set(links))


def undocumented(entry):
    value = entry.value
    # A dataclass or a named tuple that has no docstring is given its signature for one.
    if not value.__doc__ or value.__doc__.startswith(f"{value.__name__}("):
        yield entry.title
    if inspect.isclass(value):
        # Keras and unittest describe the hooks that a class overrides.
        others = [base for base in value.__mro__ if not base.__module__.startswith("tf_flowext")]
        for name, docstring in reference.members(value).items():
            if not docstring and not any(hasattr(base, name) for base in others):
                yield f"{entry.title}.{name}"


def test_every_public_name_has_a_docstring():
    modules = list(reference.namespaces())
    assert not [module for module in modules if not module.__doc__]
    code = [x for module in modules for x in reference.entries(module) if callable(x.value)]
    assert len(code) > 400
    assert not [title for entry in code for title in undocumented(entry)]


def test_sections_become_markdown():
    docstring = """Adds.

    Args:
        x: A number, or
            text: two lines.
        **rest: Others.

    Returns:
        The sum.

    Example:
        >>> add(1)
        1
    """
    assert reference.markdown(docstring) == (
        "Adds.\n\n- `x`: A number, or text: two lines.\n- `**rest`: Others.\n\n"
        "Returns: The sum.\n\n```pycon\n>>> add(1)\n1\n```"
    )
