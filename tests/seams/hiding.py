"""Two ways to take a private name away: from the seams' lookup, and from TensorFlow and Keras."""

import collections
import functools
import importlib
import pkgutil
import sys
import types

from tf_flowext._src import tf_seams
from tf_flowext._src.tf_seams import private

for module in pkgutil.iter_modules(tf_seams.__path__):
    importlib.import_module(f"{tf_seams.__name__}.{module.name}")
NAMES = list(private.REGISTRY.values())


def forget_lookups():
    for name in NAMES:
        vars(name).pop("found", None)


def hide(monkeypatch, name):
    """Makes the seams miss `name`. The list that it returns grows whenever they look for it."""
    asked = []

    def look_up(owner=None, default=None):
        asked.append(owner)
        return default

    monkeypatch.setitem(vars(name), "look_up", look_up)
    return asked


def rename(monkeypatch, old, *packages):
    """Renames an attribute in the loaded code of `packages`, as a new release of them might."""
    new = f"{old}_renamed"
    for package in packages:
        for user in _users(package)[old]:
            if isinstance(user, type):
                monkeypatch.setattr(user, new, vars(user)[old], raising=False)
                monkeypatch.delattr(user, old)
            else:
                monkeypatch.setattr(user, "__code__", _renamed(user.__code__, old, new))


def _renamed(code, old, new):
    def changed(item):
        if isinstance(item, types.CodeType):
            return _renamed(item, old, new)
        return new if isinstance(item, str) and item == old else item

    names, constants = (tuple(map(changed, items)) for items in (code.co_names, code.co_consts))
    return code.replace(co_names=names, co_consts=constants)


def _words(code):
    inner = [_words(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    return {*code.co_names, *(item for item in code.co_consts if isinstance(item, str))}.union(
        *inner
    )


@functools.cache
def _users(package):
    """For each name, the classes of `package` that define it and the functions that mention it."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(package)]
    pending = [item for module in modules for item in vars(module).values()]
    users, seen = collections.defaultdict(list), set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        # `isinstance` would make a lazy module load.
        kind, words = type(item), ()
        if issubclass(kind, type) and str(item.__module__).startswith(package):
            words = list(vars(item))
            pending += vars(item).values()
        elif kind is types.FunctionType:
            if item.__globals__.get("__name__", "").startswith(package):
                words = _words(item.__code__)
            pending.append(vars(item).get("__wrapped__"))
        elif kind is property:
            pending += [item.fget, item.fset]
        elif kind in (staticmethod, classmethod):
            pending.append(item.__func__)
        for word in words:
            users[word].append(item)
    return users
