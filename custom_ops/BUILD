# The folders, flags and instruction sets are those of build.py.

load("@flowext_settings//:settings.bzl", "FOLDERS", "FRAMEWORK")
load("//bazel:rules.bzl", "COPTS", "cuda_library", "simd_libraries")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "cpu_headers",
    hdrs = glob(["cpu/**/*.h"]),
)

simd_libraries(
    name = "simd",
    source = "cpu/simd/kernels.cc",
    deps = [":cpu_headers"],
)

# The kernels, which know nothing of TensorFlow.
cc_library(
    name = "cpu",
    srcs = glob(["cpu/*.cc"]),
    copts = COPTS,
    linkopts = ["-pthread"],
    linkstatic = True,
    deps = [
        ":cpu_headers",
        ":simd",
    ],
    alwayslink = True,
)

# An empty library that only lends TensorFlow's soname, as in build.py.
genrule(
    name = "framework_source",
    outs = ["empty.cc"],
    cmd = "touch $@",
)

cc_binary(
    name = FRAMEWORK,
    srcs = ["empty.cc"],
    linkopts = ["-Wl,-soname," + FRAMEWORK],
    linkshared = True,
)

cc_binary(
    name = "libflowext.so",
    srcs = glob([
        folder + pattern
        for folder in FOLDERS
        if folder != "cpu"
        for pattern in ("/*.cc", "/*.h")
    ], allow_empty = True),
    additional_linker_inputs = [
        "exports.map",
        FRAMEWORK,
    ],
    copts = COPTS,
    linkopts = [
        "-Wl,--no-as-needed",
        "$(location %s)" % FRAMEWORK,
        "-Wl,--version-script=$(location exports.map)",
    ],
    linkshared = True,
    deps = [":cpu"],
)

cuda_library(
    name = "cuda_launchers",
    srcs = glob(["cuda/*.cu"], allow_empty = True),
    hdrs = glob(["cpu/**/*.h", "cuda/*.cuh", "cuda/*.h"], allow_empty = True),
    architectures = [80, 90],
)

# The tests' own code is quicker to compile than it is to optimise.
TEST_COPTS = COPTS + ["-O1"]

TESTS = glob(["tests/*_test.cc"])

cc_library(
    name = "harness",
    testonly = True,
    srcs = glob(["tests/*.cc"], exclude = TESTS),
    hdrs = glob(["tests/*.h"]),
    copts = TEST_COPTS,
    linkstatic = True,
    deps = [":cpu"],
)

[
    cc_test(
        name = source.removeprefix("tests/").removesuffix(".cc"),
        size = "small",
        srcs = [source],
        copts = TEST_COPTS,
        deps = [":harness"],
    )
    for source in TESTS
]
