"""Pictures of a report, which need Graphviz and no segmenter."""

import os
from xml.etree import ElementTree

import pytest

from tf_flowext._src.cli.main import main
from tf_flowext.tensorrt import Rejected, Report

NAMES = ['a"b', "<b>c</b>", "d&lt;&", r"e\N\n", "f\\", "größe/g:0", "node", "h--i", "{j|k};"]
REPORT = Report(
    "partitioned",
    None,
    "FP32",
    False,
    rejected=[Rejected("cut", "Cumsum", "rank < 2 & more")],
    inputs=NAMES,
    # The last edge makes a loop, as a graph of TensorFlow 1 can have.
    edges=[*((name, "cut") for name in NAMES), ("cut", "node")],
)


def test_names_are_drawn_as_the_text_that_they_are(tmp_path):
    REPORT.draw(tmp_path / "net.SVG")
    groups = ElementTree.parse(tmp_path / "net.SVG").findall(".//{*}g")
    nodes = [group for group in groups if group.get("class").startswith("node")]
    assert sorted([text.text for text in node.findall("{*}text")] for node in nodes) == sorted(
        [*([name] for name in NAMES), ["cut (Cumsum)", "rank < 2 & more"]]
    )
    assert sum(group.get("class") == "edge" for group in groups) == len(REPORT.edges)


def test_without_graphviz_only_svg_fails_and_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="apt-get install graphviz"):
        REPORT.draw("net.svg")
    with pytest.raises(SystemExit, match="apt-get install graphviz"):
        main(["trt", "convert", "unread", "out", "--draw=net.svg"])
    REPORT.draw("net.dot")
    assert os.listdir() == ["net.dot"]


def test_a_failure_of_graphviz_is_passed_on_and_keeps_the_earlier_picture(tmp_path, monkeypatch):
    (tmp_path / "dot").write_text("#!/bin/sh\necho no layout engine >&2; exit 3\n")
    (tmp_path / "dot").chmod(0o755)
    (tmp_path / "net.svg").write_text("earlier")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"exited with 3: no layout engine$"):
        REPORT.draw(tmp_path / "net.svg")
    assert (tmp_path / "net.svg").read_text() == "earlier"
