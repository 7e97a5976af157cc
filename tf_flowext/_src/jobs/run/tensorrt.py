"""Where a job meets TF-TRT. Nothing of that is imported until a job asks for it."""

import contextlib
from typing import Any

from tf_flowext._src.jobs.core.options import Options
from tf_flowext._src.native import dispatch


def tracing_for(options: Options, is_training: bool) -> contextlib.AbstractContextManager[Any]:
    """A context that traces a job in stock ops if TF-TRT, which knows no others, will see it."""
    if options.tensorrt.enabled and not is_training:
        from tf_flowext._src.tensorrt import interpreter

        if not interpreter.missing_for_segments():
            return dispatch.implementation("tensorflow")
    return contextlib.nullcontext()


def refuse_eager(job: str, options: Options) -> None:
    """Warns, or raises if strict, when an eager job asks for TF-TRT: it has no graph to convert."""
    if options.tensorrt.enabled:
        from tf_flowext._src.tensorrt.conversion import complain

        complain(f"job {job!r}", "eager execution is on", options.tensorrt.others.strict)


def accelerator(*arguments: Any) -> Any:
    """An `Accelerated` with these arguments."""
    from tf_flowext._src.jobs.run.accelerated import Accelerated

    return Accelerated(*arguments)
