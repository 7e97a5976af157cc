"""`experimental.custom_op_module`, with an op of two inputs whose gradient is known."""

import numpy as np
import pytest

import tf_flowext as flow
from tests.ops.jobs import differentiated, normal
from tests.support import assert_close

API = """
import oneflow as flow

def scaled(x, w):
    op = flow.user_op_builder("it").Op("scaled_forward").Input("w", [w]).Input("x", [x])
    return op.Output("y").Build().InferAndTryRun().SoleOutputBlob()
""".replace("oneflow", "tf_flowext")
KERNELS = """
def forward(args):
    x, w = args
    return (x * w).sum(1)

def backward(args):
    dy, w, x = args
    return [dy[:, None] * x, dy[:, None] * w]
"""
DEFINITION = """
// REGISTER_USER_OP("scaled_forward").Input("old")
REGISTER_USER_OP("scaled_forward").Input("x").Input("w").Output("y");
REGISTER_USER_OP("scaled_backward").Input("dy").Input("w").Input("x").Output("dw").Output("dx");
REGISTER_USER_OP_GRAD("scaled_forward").SetBackwardOpConfGenFn([](Context* ctx) {
  ctx->DefineOp(name, [&ctx](Builder& builder) {
    return builder.OpTypeName("scaled_backward")
        .InputBind("x", ctx->FwOp().input("x", 0))
        .InputBind("w", ctx->FwOp().input("w", 0))
        .InputBind("dy", ctx->FwOp().output_grad("y", 0)).Output("dw").Output("dx").Build();
  });
  const auto& get_dx = [&ctx, &name]() -> const std::string& {
    return ctx->GetOp(name).output("dx", 0);
  };
  ctx->FwOp().InputGradBind(user_op::OpArg("x", 0), get_dx);
  ctx->FwOp().InputGradBind(user_op::OpArg("w", 0), [&]() { return ctx->GetOp(name).output("dw", 0); });
});
"""


def module(tmp_path, definition=DEFINITION):
    (tmp_path / "scaled").mkdir()
    for suffix, text in {
        "py_api.py": API,
        "py_kernel.py": KERNELS,
        "cpp_def.cpp": definition,
    }.items():
        (tmp_path / "scaled" / f"scaled_{suffix}").write_text(text)
    return flow.experimental.custom_op_module("scaled", tmp_path).py_api().cpp_def().py_kernel()


def test_the_value_and_the_gradients(tmp_path, mode):
    loaded = module(tmp_path)
    loaded.build_load()
    x, w, upstream = normal(4, 3), normal(4, 3, seed=1), normal(4)
    y, dx, dw = differentiated(loaded.api.scaled, x, w, upstream=upstream, devices=2)
    assert_close(y, np.einsum("ij,ij->i", x, w))
    assert_close([dx, dw], [upstream[:, None] * w, upstream[:, None] * x])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('ctx->FwOp().input("w", 0)', "other", "cannot tell from REGISTER_USER_OP_GRAD"),
        (", get_dx)", ", unknown)", "cannot tell from REGISTER_USER_OP_GRAD"),
        ('OP("scaled_backward', 'OP("back', r'lacks REGISTER_USER_OP\("scaled_backward"\)'),
    ],
)
def test_a_definition_that_cannot_be_followed_is_refused(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        module(tmp_path, DEFINITION.replace(old, new)).build_load()


def test_a_cpp_kernel_and_a_missing_file_are_named(tmp_path):
    with pytest.raises(NotImplementedError, match="use py_kernel"):
        module(tmp_path).cpp_kernel()
    with pytest.raises(FileNotFoundError, match=r"other_py_api\.py"):
        flow.experimental.custom_op_module("other", tmp_path).py_api()
