"""Prints what `custom_ops/build.py` builds with, as Starlark, so that the two builds agree."""

import json
import runpy
import sys

native = runpy.run_path(sys.argv[1])
settings = {name: native[name] for name in ("FLAGS", "FOLDERS", "FRAMEWORK")}
settings["SIMD_FLAGS"] = {
    target: native["simd_flags"](target) for target in [*native["INSTRUCTION_SETS"], "other"]
}
for name, value in settings.items():
    print(name, "=", json.dumps(value))
