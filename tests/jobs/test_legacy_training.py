import numpy as np
import pytest

import tf_flowext as flow
from tests.jobs import formulas
from tests.jobs.problems import STEPS, Embedding
from tests.support import keeper, stored, variable
from tf_flowext._src.jobs.train import legacy_training

B = 0.1
DECAY = {"weight_decay_conf": {"weight_decay_rate": 0.1}}
MOMENTS = {"beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3}


def older_config(conf, rate=B):
    config = flow.FunctionConfig()
    config.train.primary_lr(rate)
    config.train.model_update_conf(conf)
    return config


@pytest.mark.parametrize(
    ("conf", "rule"),
    [
        ({"naive_conf": {}, **DECAY}, formulas.sgd(0, 0.1)),
        ({"momentum_conf": {}}, formulas.sgd()),
        ({"momentum_conf": {"beta": 0.5}, **DECAY}, formulas.sgd(0.5, 0.1)),
        ({"adam_conf": MOMENTS, **DECAY}, formulas.adam(*MOMENTS.values(), 0.1)),
        ({"adam_conf": {"do_bias_correction": True}}, formulas.adam(corrected=True)),
        ({"lazy_adam_conf": {}}, formulas.adam(corrected=True)),
        ({"rmsprop_conf": {"decay_rate": 0.8}}, formulas.rmsprop(0.8)),
        ({"lars_conf": {"lars_coefficient": 0.3}, **DECAY}, formulas.lars(c=0.3, d=0.1)),
        ({"lamb_conf": MOMENTS, **DECAY}, formulas.lamb(*MOMENTS.values(), 0.1)),
    ],
)
def test_each_optimizer(conf, rule):
    problem = Embedding()
    problem.check(problem.job(flow.losses.add_loss, older_config(conf)), {"w": (rule, lambda t: B)})


@pytest.mark.parametrize(
    ("decay", "rate"),
    [
        *[
            (
                {f"{shape}_conf": {"decay_batches": 7, "decay_rate": 0.6, "staircase": True}},
                formulas.decaying(shape, B, 7, 0.6, True),
            )
            for shape in ("exponential", "inverse_time", "natural_exp")
        ],
        (
            {"piecewise_constant_conf": {"boundaries": [6], "values": [0.5, 0.2]}},
            formulas.piecewise([6], [0.5, 0.2]),
        ),
        (
            {"piecewise_scaling_conf": {"boundaries": [6], "scales": [0.5, 0.2]}},
            formulas.piecewise([6], [0.5 * B, 0.2 * B]),
        ),
        (
            {"polynomial_conf": {"decay_batches": 7, "cycle": True}},
            formulas.polynomial(B, 7, cycle=True),
        ),
        ({"cosine_conf": {"decay_batches": 13, "alpha": 0.2}}, formulas.cosine(B, 13, 0.2)),
        ({"linear_cosine_conf": {"decay_batches": 13}}, formulas.linear_cosine(B, 13)),
    ],
)
def test_each_schedule_after_a_warmup(decay, rate):
    warmup = {"constant_conf": {"warmup_batches": 3, "multiplier": 0.25}}
    config = older_config({"naive_conf": {}, "learning_rate_decay": decay, "warmup_conf": warmup})
    schedule = legacy_training.optimizer(config.options.train).lr_scheduler
    expected = list(map(formulas.constant_warmup(rate, B, 3, 0.25), range(STEPS)))
    np.testing.assert_allclose([schedule(t) for t in range(STEPS)], expected, 1e-6)


def test_warmup_schedule_and_clipping_in_a_job():
    conf = {
        "momentum_conf": {},
        "warmup_conf": {"linear_conf": {"warmup_batches": 5, "start_multiplier": 0.2}},
        "learning_rate_decay": {"cosine_conf": {"decay_batches": 15}},
        "clip_conf": {"clip_by_global_norm": {"clip_norm": 0.7}},
    }
    problem = Embedding()
    problem.check(
        problem.job(flow.losses.add_loss, older_config(conf)),
        {"w": (formulas.sgd(), formulas.linear_warmup(formulas.cosine(B, 15), B, 5, 0.2))},
        adjust=lambda g, w: g * min(1, 0.7 / np.linalg.norm(g)),
    )


def test_a_config_in_the_type_s_place_trains_with_all_its_settings(mode):
    decay = {"weight_decay_rate": 0.5, "excludes": {"pattern": ["bias"]}}
    config, seen = older_config({"naive_conf": {}, "weight_decay_conf": decay}, 0.5), {}
    config.train.secondary_lr(2)
    config.train.loss_scale_factor(8)
    ones = flow.ones_initializer()

    @flow.global_function(config)
    def train(x=flow.FixedTensorDef((1, 1))):
        y = flow.layers.dense(x, 1, kernel_initializer=ones, bias_initializer=ones, name="fc")
        flow.watch_diff(y, keeper(seen, "dy"))
        flow.losses.add_loss(y)

    assert train([[3]]) is None
    assert (stored("fc-weight"), stored("fc-bias"), seen["dy"]) == (1 - 0.5 * (3 + 0.5), 1 - 2, 8)


def test_accumulation_alone_makes_the_older_form_train():
    config = flow.FunctionConfig()
    config.train.num_gradient_accumulation_steps(3)

    @flow.global_function(config)
    def train():
        w = variable("w", [0.0])
        flow.optimizer.SGD(1).minimize(w)
        return w

    np.testing.assert_array_equal(train().get().numpy(), [0, 0, 0])
    assert stored("w") == -1


def test_a_predict_job_does_not_use_the_settings():
    @flow.global_function(function_config=older_config({"naive_conf": {}}))
    def job():
        flow.losses.add_loss(variable("w", [0.0]))

    with pytest.raises(ValueError, match='type="train"'):
        job()


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        (None, r"lacks train\.model_update_conf"),
        ({}, "one of naive_conf, momentum_conf"),
        ({"naive_conf": {}, "adam_conf": {}}, "one of naive_conf, momentum_conf"),
        ({"naive_conf": {}, "warmup_cnf": {}}, "no field 'warmup_cnf'; did you mean 'warmup_conf'"),
        ({"momentum_conf": {"betta": 0.5}}, "no field 'betta'; did you mean 'beta'"),
        ({"adam_conf": {"lr_scheduler": 0.5}}, "adam_conf has no field 'lr_scheduler'"),
        ({"lazy_adam_conf": {"do_bias_correction": False}}, "no field 'do_bias_correction'"),
        ({"naive_conf": {}, "learning_rate_decay": {"cosine_conf": {}}}, "needs .*'decay_batches'"),
        ({"rmsprop_conf": {}, **DECAY}, "rmsprop_conf has no weight decay"),
    ],
)
def test_bad_settings(conf, message):
    config = flow.FunctionConfig() if conf is None else older_config(conf)
    config.train.primary_lr(B)

    @flow.global_function(config)
    def train():
        flow.losses.add_loss(variable("w", [0.0]))

    with pytest.raises(ValueError, match=message):
        train()
