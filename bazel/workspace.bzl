"""The repositories that the build needs. None is downloaded."""

def _settings(ctx):
    files = [ctx.path(ctx.attr._script), ctx.path(ctx.attr._build)]
    for file in files:
        ctx.watch(file)
    done = ctx.execute([ctx.getenv("PYTHON", "python3")] + files)
    if done.return_code:
        fail("Python could not read custom_ops/build.py: " + done.stderr)
    ctx.file("settings.bzl", done.stdout)
    ctx.file("BUILD")

settings_repository = repository_rule(
    _settings,
    attrs = {
        "_build": attr.label(default = "//custom_ops:build.py"),
        "_script": attr.label(default = "//bazel:settings.py"),
    },
)

def _nvcc(ctx):
    home = ctx.getenv("CUDA_HOME")
    ctx.getenv("PATH")  # So that a new PATH means a new search.
    nvcc = ctx.path(home + "/bin/nvcc") if home else ctx.which("nvcc")
    if not nvcc or not nvcc.exists:
        fail("--config=cuda needs nvcc, which is not %s" % ("at %s" % nvcc if home else "on PATH"))

    # nvcc finds its headers beside the name that it is called by, so a link would not do.
    ctx.file("nvcc", '#!/bin/sh\nexec "%s" "$@"\n' % nvcc.realpath)
    ctx.file("BUILD", 'exports_files(["nvcc"])')

nvcc_repository = repository_rule(_nvcc, local = True)

def _stand_in(ctx):
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)

stand_in = repository_rule(_stand_in, attrs = {"files": attr.string_dict()})

def _forwarding(*rules):
    return "".join(["def %s(**kwargs):\n    native.%s(**kwargs)\n" % (rule, rule) for rule in rules])

def _idle(rule):
    return "def %s(name, **kwargs):\n    native.filegroup(name = name)\n" % rule

def flowext_repositories():
    """Call this from WORKSPACE."""
    settings_repository(name = "flowext_settings")
    nvcc_repository(name = "flowext_cuda")

    # Bazel's own BUILD files load these, which it would otherwise download. What they take from
    # them is built in, or plays no part here.
    stand_in(name = "rules_cc", files = {
        "cc/BUILD": "",
        "cc/defs.bzl": _forwarding("cc_binary", "cc_library", "cc_toolchain", "cc_toolchain_suite"),
    })
    stand_in(name = "rules_python", files = {
        "python/BUILD": "",
        "python/defs.bzl": _forwarding("py_binary", "py_library", "py_test"),
    })
    stand_in(name = "rules_license", files = {"rules/BUILD": "", "rules/license.bzl": _idle("license")})
    stand_in(name = "bazel_skylib", files = {"BUILD": "", "bzl_library.bzl": _idle("bzl_library")})
