workspace(name = "tf_flowext")

load("//bazel:workspace.bzl", "flowext_repositories")

flowext_repositories()
