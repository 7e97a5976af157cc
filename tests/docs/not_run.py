"""The one list of the manual's code that CI cannot run, with the reason and a lesser check."""

import argparse
import ast
import functools
import importlib.util
import inspect
import re
import shlex
import subprocess
from unittest import mock

import pytest

import tf_flowext as flow
from tests.docs.pages import ROOT
from tf_flowext._src.cli.main import main


def _words(command):
    return shlex.split(command, comments=True)


def make_knows_it(command):
    subprocess.run(["make", "--dry-run", *_words(command)[1:]], cwd=ROOT, check=True)


def the_shell_reads_it(command):
    subprocess.run(["sh", "-n", "-c", command], check=True)


def its_extras_exist(command):
    project = (ROOT / "pyproject.toml").read_text()
    for extras in re.findall(r"\[([\w,-]+)\]", command):
        for extra in extras.split(","):
            assert f"\n{extra} = [" in project, f"there is no extra {extra}"


def its_target_exists(command):
    target = re.search(r"//custom_ops:(\S+)", command)[1]
    assert f'name = "{target}"' in (ROOT / "custom_ops" / "BUILD").read_text()


def its_module_exists(command):
    assert importlib.util.find_spec(_words(command)[2])


def its_arguments_parse(command):
    parse = argparse.ArgumentParser.parse_args

    class Parsed(Exception):
        pass

    def parse_and_stop(parser, words):
        raise Parsed(parse(parser, words))

    words = _words(re.search(r'tf-flowext (.*?)(\)"|$)', command)[1])
    stopping = mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with stopping, pytest.raises(Parsed):
        main(words)


def its_calls_bind(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)).startswith("flow."):
            function = functools.reduce(getattr, name.split(".")[1:], flow)
            inspect.signature(function).bind(*node.args, **{k.arg: k for k in node.keywords})


# A pattern is searched for in each shell command, and in each Python block.
NOT_RUN = [
    (r"images_background_small", "It needs Omniglot, which is downloaded.", the_shell_reads_it),
    (
        r"^tf-flowext (train|evaluate|embed|export|audit) .*\b(omniglot|run)/",
        "It needs a data set, and minutes. `make test-install` runs the four commands.",
        its_arguments_parse,
    ),
    (r"^make\b", "It is CI itself, or builds an environment for minutes.", make_knows_it),
    (r"^pip install ", "It downloads. `make matrix` and `make test-install` do.", its_extras_exist),
    (r"^bazel ", "It builds for minutes. `make test-bazel` does.", its_target_exists),
    (r"^python -m benchmarks\.", "It takes minutes, and tests are not timed.", its_module_exists),
    (r"tf-flowext trt setup", "It downloads a second TensorFlow.", its_arguments_parse),
    (r"^tf-flowext build-cuda", "It needs nvcc, and minutes.", its_arguments_parse),
    (r"^tf-flowext worker", "It serves the network until it is stopped.", its_arguments_parse),
    (r"flow\.env\.machine\(", "It needs a second machine.", its_calls_bind),
]


def runs(code):
    """Whether CI can run `code`. If it cannot, this makes the lesser check."""
    for pattern, _, check in NOT_RUN:
        if re.search(pattern, code):
            check(code)
            return False
    return True
