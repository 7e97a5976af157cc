#include "cpu/margin_softmax.h"

#include <cmath>

#include "glue/kernel.h"
#include "glue/variables.h"

namespace flowext {
namespace {

struct HeadKernel {
  static constexpr const char* kName = "margin_softmax_loss";
  const bool sampled;
  const float epsilon;
  const int threads;

  explicit HeadKernel(const Attributes& attributes)
      : sampled(attributes.Int("sampled") != 0),
        epsilon(attributes.Float("epsilon")),
        threads(attributes.Threads()) {
    if (!(epsilon >= 0 && std::isfinite(epsilon))) {
      Reject("epsilon must be in [0, inf), got ", epsilon);
    }
  }

  // `rows` is input `first` and `labels` the next. TensorFlow keeps inputs alive while the op
  // runs, so the pointers outlive the Tensors made here.
  HeadInputs CheckedInputs(const Context& context, const Tensor& embeddings, const Tensor& centers,
                           int first) const {
    const Tensor rows = context.Input(first, "rows"), labels = context.Input(first + 1, "labels");
    const int64_t batch = embeddings.RequireRank(2).shape()[0], features = embeddings.shape()[1];
    const int64_t stored = centers.RequireRank(2).shape()[0];
    if (features == 0) Reject("embeddings need features, got shape ", ToString(embeddings.shape()));
    centers.RequireShape({stored, features});
    if (centers.dtype() != DType::kFloat16 && centers.dtype() != DType::kBFloat16) {
      centers.RequireType(embeddings.dtype());
    }
    embeddings.RequireType(ComputeType(centers.dtype()));
    if (sampled) rows.RequireRank(1).RequireIndices(0, stored);
    const int64_t classes = sampled ? rows.size() : stored;
    labels.RequireShape({batch}).RequireIndices(-1, classes);
    return {centers.dtype(), batch, features, classes, embeddings.data(), centers.data(),
            sampled ? rows.data<int64_t>() : nullptr, labels.data<int64_t>(), epsilon};
  }

  // Reads `others`, `logits`, `d_others` and `d_target`, from input `first` on.
  static HeadBackwardArgs CheckedBackwardArgs(const Context& context, const HeadInputs& inputs,
                                              int first) {
    const auto per_example = [&](int offset, const char* name) {
      return context.Input(first + offset, name).RequireShape({inputs.batch}).data();
    };
    HeadBackwardArgs args{};
    args.others = per_example(0, "others");
    args.d_others = per_example(2, "d_others");
    args.d_target = per_example(3, "d_target");
    // The composite's forward pass keeps none.
    const Tensor logits = context.Input(first + 1, "logits");
    if (logits.size() > 0) args.logits = logits.RequireShape({LogitsToKeep(inputs)}).data();
    return args;
  }
};

struct ForwardKernel : HeadKernel {
  using HeadKernel::HeadKernel;

  void Compute(const Context& context) const {
    const Tensor embeddings = context.Input(0, "embeddings"), centers = context.Input(1, "centers");
    const HeadInputs inputs = CheckedInputs(context, embeddings, centers, 2);
    const Tensor thresholds = context.Input(4, "thresholds");
    const int64_t ranked = thresholds.size() ? inputs.batch : 0;
    thresholds.RequireShape({ranked});
    const Tensor others = context.Output(0, {inputs.batch});
    const Tensor target = context.Output(1, {inputs.batch});
    const Tensor ranks = context.Output(2, {ranked});
    const Tensor logits = context.Output(3, {LogitsToKeep(inputs)});
    HeadOutputs outputs{others.data(), target.data(), logits.size() ? logits.data() : nullptr};
    if (ranked) outputs.thresholds = thresholds.data(), outputs.ranks = ranks.data<int64_t>();
    HeadForward(inputs, outputs, threads);
  }
};

struct GradientKernel : HeadKernel {
  const bool for_centers;

  explicit GradientKernel(const Attributes& attributes)
      : HeadKernel(attributes), for_centers(attributes.Int("for_centers") != 0) {}

  void Compute(const Context& context) const {
    const Tensor embeddings = context.Input(0, "embeddings"), centers = context.Input(1, "centers");
    const HeadInputs inputs = CheckedInputs(context, embeddings, centers, 2);
    HeadBackwardArgs args = CheckedBackwardArgs(context, inputs, 4);
    const Tensor d_embeddings = context.Output(0, embeddings.shape());
    const Tensor d_centers = context.Output(1, {for_centers ? inputs.classes : 0, inputs.features});
    args.d_embeddings = d_embeddings.data();
    args.action = for_centers ? CenterAction::kReturn : CenterAction::kNothing;
    args.destination = d_centers.data();
    HeadBackward(inputs, args, threads);
  }
};

// Two threads would race to update a row that is named twice.
void RequireDistinctRows(const HeadInputs& inputs, int64_t stored) {
  std::vector<bool> named(stored);
  for (int64_t i = 0; i < inputs.classes; ++i) {
    const int64_t row = inputs.rows[i];
    if (named[row]) Reject("rows must be distinct, got ", row, " again at index ", i);
    named[row] = true;
  }
}

struct Rule {
  const char* name;
  CenterAction action;
  int slots;
};

constexpr Rule kRules[] = {{"sgd", CenterAction::kSgd, 0},
                           {"momentum", CenterAction::kMomentum, 1},
                           {"nesterov", CenterAction::kNesterov, 1},
                           {"adam", CenterAction::kAdam, 2}};

Rule RuleNamed(const std::string& name) {
  std::string known;
  for (const Rule& rule : kRules) {
    if (name == rule.name) return rule;
    known += Join(known.empty() ? "'" : ", '", rule.name, "'");
  }
  Reject("rule must be one of ", known, ", got '", name, "'");
}

struct UpdateKernel : HeadKernel {
  const Rule rule;
  const int count;

  explicit UpdateKernel(const Attributes& attributes)
      : HeadKernel(attributes),
        rule(RuleNamed(attributes.String("rule"))),
        count(static_cast<int>(attributes.Int("N"))) {
    if (count != 1 + rule.slots) {
      Reject("variables must have length ", 1 + rule.slots, " for the rule '", rule.name,
             "', got ", count);
    }
  }

  void Compute(const Context& context) const {
    const Tensor embeddings = context.Input(count, "embeddings");
    const Tensor hyper = context.Input(count + 7, "hyper");
    const LockedVariables variables(context, count);
    const Tensor centers = variables.Get(0, "centers");
    const HeadInputs inputs = CheckedInputs(context, embeddings, centers, count + 1);
    if (sampled) RequireDistinctRows(inputs, centers.shape()[0]);
    HeadBackwardArgs args = CheckedBackwardArgs(context, inputs, count + 3);
    for (int i = 1; i < count; ++i) {
      const Tensor slot = variables.Get(i, "the optimizer's state");
      args.slots[i - 1] = slot.RequireShape(centers.shape()).RequireType(embeddings.dtype()).data();
      const bool repeated = slot.data() == centers.data() || args.slots[0] == args.slots[1];
      if (repeated && slot.size() > 0) Reject("variable ", i, " repeats an earlier one");
    }
    args.hyper = hyper.RequireShape({kHyperCount}).data();
    const Tensor d_embeddings = context.Output(0, embeddings.shape());
    args.d_embeddings = d_embeddings.data();
    args.action = rule.action;
    args.destination = centers.data();
    HeadBackward(inputs, args, threads);
  }
};

const bool registered = RegisterKernel<ForwardKernel>("FlowextMarginSoftmax") &&
                        RegisterKernel<GradientKernel>("FlowextMarginSoftmaxGrad") &&
                        RegisterKernel<UpdateKernel>("FlowextMarginSoftmaxUpdate");

}  // namespace
}  // namespace flowext
