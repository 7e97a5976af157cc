"""Macros for custom_ops/BUILD."""

load("@flowext_settings//:settings.bzl", "FLAGS", "SIMD_FLAGS")

_INCLUDE = "-Icustom_ops"
COPTS = FLAGS + [_INCLUDE]

def simd_libraries(name, source, deps):
    """A library that holds `source` once for each instruction set of the target's architecture."""
    choices = {}
    for cpu, instruction_sets in SIMD_FLAGS.items():
        builds = {"%s_%s_%s" % (name, cpu, isa): flags for isa, flags in instruction_sets.items()}
        for build, flags in builds.items():
            native.cc_library(
                name = build,
                srcs = [source],
                copts = COPTS + flags,
                linkstatic = True,
                tags = ["manual"],
                deps = deps,
            )
        choices["//conditions:default" if cpu == "other" else "@platforms//cpu:" + cpu] = list(builds)
    native.cc_library(name = name, deps = select(choices))

def cuda_library(name, srcs, hdrs, architectures):
    """A static library from nvcc, which `:all` holds only under --config=cuda."""
    only_with_cuda = select({"//bazel:cuda": [], "//conditions:default": ["@platforms//:incompatible"]})
    flags = [_INCLUDE, "-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    flags += ["-gencode=arch=compute_%d,code=sm_%d" % (each, each) for each in architectures]

    # Later GPUs compile this at run time.
    flags.append("-gencode=arch=compute_{0},code=compute_{0}".format(max(architectures)))
    for source in srcs:
        native.genrule(
            name = source + ".compile",
            srcs = [source] + hdrs,
            outs = [source + ".pic.o"],
            cmd = "$(location :%s_nvcc) %s -c $(location %s) -o $@" % (name, " ".join(flags), source),
            target_compatible_with = only_with_cuda,
            tools = [name + "_nvcc"],
        )
    native.filegroup(
        name = name + "_nvcc",
        srcs = select({"//bazel:cuda": ["@flowext_cuda//:nvcc"], "//conditions:default": []}),
    )
    native.cc_library(
        name = name,
        srcs = [source + ".pic.o" for source in srcs],
        hdrs = hdrs,
        linkstatic = True,
        target_compatible_with = only_with_cuda,
    )
