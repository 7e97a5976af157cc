"""Names that do nothing, names that are not provided, and names that do not exist."""

import copy
import functools
import re
from pathlib import Path

import numpy as np
import pytest

import tf_flowext as flow
from tests.support import plain_sgd, stored, variable
from tf_flowext._src.base import coverage

KEYWORDS = "flow.experimental.scope.config"
REFUSED = {name: advice for advice, names in coverage.INSTEAD.items() for name in names}


def resolve(path, config=None):
    roots = {"flow": flow, "FunctionConfig": config or flow.FunctionConfig()}
    first, *rest = path.split(".")
    if path.startswith("flow.nn.Module."):
        return getattr(flow.nn.Module(), rest[-1])
    return functools.reduce(getattr, rest, roots[first])


def test_a_job_is_the_same_with_every_accepted_switch_on():
    def step(config, hints):
        @flow.global_function("train", config)
        def job() -> flow.typing.Numpy:
            with flow.experimental.scope.config(**hints):
                loss = flow.math.square(variable("w", [1.0, 2.0]))
            plain_sgd(0.25).minimize(loss)
            return loss

        outcome = (
            job().tolist(),
            stored("w").tolist(),
            [op.type for op in job.graph.get_operations()],
        )
        flow.clear_default_session()
        return outcome

    plain, config = step(flow.FunctionConfig(), {}), flow.FunctionConfig()
    assert plain[:2] == ([1, 4], [0.75, 1.5])
    for namespace, names in coverage.ACCEPTED.items():
        for name in names if namespace != KEYWORDS else ():
            switch = resolve(f"{namespace}.{name}", config)
            assert switch is coverage.accept, (
                f"{name} is defined, so it does not belong in the table"
            )
            switch(True)
    assert config.options == flow.FunctionConfig().options
    assert step(config, dict.fromkeys(coverage.ACCEPTED[KEYWORDS], 1)) == plain


@pytest.mark.parametrize("name", REFUSED)
def test_a_name_that_is_not_provided_says_what_to_use(name):
    path = name if name.startswith("FunctionConfig.") else f"flow.{name}"
    with pytest.raises(NotImplementedError) as caught:
        resolve(path)
    assert str(caught.value) == f"{path} is not provided by tf_flowext; use {REFUSED[name]}"


def test_the_advice_names_things_that_exist():
    words = {word.rstrip(",()") for advice in coverage.INSTEAD for word in advice.split()}
    paths = [word for word in words if word.startswith("flow.") and "*" not in word]
    assert paths
    for path in paths:
        assert resolve(path) is not None


def test_a_program_can_probe_for_a_missing_name():
    assert not hasattr(flow, "Tensor")
    assert getattr(flow.nn, "Parameter", 5) == 5


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("flow.global_fuction", "global_function"),
        ("flow.math.reduce_summ", "reduce_sum"),
        ("flow.optimizer.warmup.liner", "linear"),
        ("flow.config.use_rmda", "use_rdma"),
        ("flow.config.colective_boxing", "collective_boxing"),
        ("flow.config.collective_boxing.enable_fuson", "enable_fusion"),
        ("FunctionConfig.enable_inplce", "enable_inplace"),
        ("FunctionConfig.train.primary_rl", "primary_lr"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(path, meant):
    with pytest.raises(AttributeError, match=f"did you mean '{meant}'"):
        resolve(path)


def test_a_misspelt_hint_gets_a_suggestion():
    with pytest.raises(TypeError, match="did you mean 'checkpointing'"):
        flow.experimental.scope.config(checkpoint=True)


def test_a_copied_config_keeps_its_settings_and_its_switches():
    config = flow.FunctionConfig()
    config.default_data_type(flow.double)
    copied = copy.deepcopy(config)
    copied.enable_inplace(False)

    @flow.global_function(function_config=copied)
    def job() -> flow.typing.Numpy:
        return flow.get_variable("v", (1,), None, flow.ones_initializer())

    assert job().dtype == np.float64


def documented(heading):
    """The rows of the table under a heading of the page for OneFlow's users."""
    page = (Path(__file__).parents[2] / "docs/coming-from-oneflow.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| (`.*) \| (.*) \|$", section, re.MULTILINE)


def names_in(cell):
    return re.findall(r"`(.+?)`", cell)


def test_the_docs_list_every_accepted_switch():
    listed = {under.strip("`"): names_in(names) for under, names in documented("Accepted switches")}
    assert listed == coverage.ACCEPTED


def test_the_docs_list_every_name_that_is_not_provided():
    rows = documented("What is not provided")
    assert {advice.replace("`", ""): names_in(names) for names, advice in rows} == coverage.INSTEAD
