"""The state that a session's jobs share, as plain data. `session.py` has the operations on it."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from tf_flowext._src.sharding.resources import Resources
from tf_flowext._src.storage.store import Variable

# Traces one job, unless that has been done.
Build = Callable[[], object]


@dataclasses.dataclass(eq=False)
class Session:
    """One set of jobs and the variables that they share.

    Attributes:
        pending: The build callback of each job that has yet to be traced, by the job's name, in
            the order of their definition.
        modules: Objects that outlive a trace, by their job's name and their own.
        releases: What `clear_default_session` calls, to free the jobs' graphs.
        legacy_model_io: Whether `train.CheckPoint` may return variables to their first values.
        mutex: The reentrant lock that `session.locked` gives. Take it only through that function.
    """

    resources: Resources = dataclasses.field(default_factory=Resources)
    variables: dict[str, Variable] = dataclasses.field(default_factory=dict)
    pending: dict[str, Build] = dataclasses.field(default_factory=dict)
    modules: dict[tuple[str, str], Any] = dataclasses.field(default_factory=dict)
    releases: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    legacy_model_io: bool = False
    mutex: contextlib.AbstractContextManager[object] = dataclasses.field(
        default_factory=threading.RLock
    )
