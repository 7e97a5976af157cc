#include "cpu/fast_head.h"

#include <cmath>

#include "cpu/head_plan.h"
#include "cpu/thread_pool.h"

namespace flowext {
namespace {

// With fewer centers, sampling drops too few entries to pay.
constexpr int64_t kFewestRows = 512;
constexpr int64_t kMostFeatures = 1 << 16;
// Past this length of an embedding, 16 bits round a logit by more than 0.01.
constexpr float kLongestEmbedding = 1000;
constexpr int64_t kMostParts = 32;

struct Extent {
  float length, largest;
};

Extent ExtentOf(const HeadInputs& in, int64_t example) {
  const float* const x = static_cast<const float*>(in.embeddings) + example * in.features;
  // Several sums, so that the loop vectorises.
  constexpr int kWays = 8;
  float squares[kWays] = {}, largest[kWays] = {};
  for (int64_t d = 0; d < in.features; d += kWays) {
    for (int k = 0; k < kWays && d + k < in.features; ++k) {
      squares[k] += x[d + k] * x[d + k];
      largest[k] = std::max(largest[k], std::abs(x[d + k]));
    }
  }
  for (int k = 1; k < kWays; ++k) squares[0] += squares[k];
  return {std::sqrt(squares[0]), *std::max_element(largest, largest + kWays)};
}

std::vector<float> LogitSteps(const HeadPlan<float>& plan) {
  std::vector<float> steps(plan.padded_batch);
  for (int64_t i = 0; i < plan.in.batch; ++i) steps[i] = ExtentOf(plan.in, i).length / kLogitSteps;
  return steps;
}

}  // namespace

int64_t FastLogitsToKeep(const HeadInputs& in) {
  const SimdKernels& simd = ActiveKernels();
  const int64_t rows = in.classes * in.sub_centers;
  if (!in.noise || !simd.fast.integer_bytes || in.storage == DType::kFloat64 || in.batch == 0 ||
      in.batch > INT32_MAX || rows < kFewestRows || in.features > kMostFeatures) {
    return 0;
  }
  const float coarsest = kCoarsestStep * simd.fast.levels(in.features);
  for (int64_t i = 0; i < in.batch; ++i) {
    const Extent extent = ExtentOf(in, i);
    if (!(extent.length <= kLongestEmbedding && extent.largest <= coarsest)) return 0;
  }
  const int64_t tiles = CeilDiv(in.classes, kTileRows / in.sub_centers);
  const int64_t row_size = RoundUp(in.batch, simd.panel_bytes / sizeof(float)) / 2;
  // They may take 1 GiB, or as much as the centers in use would in float32.
  const bool fits = row_size <= in.features || tiles * kTileRows <= (int64_t{1} << 28) / row_size;
  return fits ? tiles * kTileRows * row_size : 0;
}

void FastForward(const HeadInputs& in, const HeadOutputs& out, int threads) {
  const HeadPlan<float> plan(in, nullptr, threads, 8 * int64_t{threads});
  const FastKernels& fast = plan.simd.fast;
  const std::vector<float> logit_steps = LogitSteps(plan);
  const float longest = *std::max_element(logit_steps.begin(), logit_steps.end()) * kLogitSteps;
  const int64_t words = CeilDiv(in.features * fast.integer_bytes, sizeof(int32_t));
  Scratch<int32_t> panels(plan.padded_batch * words), centers(plan.threads * kTileRows * words);
  std::vector<float> steps(plan.padded_batch);
  std::vector<int32_t> offsets(plan.padded_batch);
  const IntegerBatch integers{words, panels.get(), steps.data(), offsets.data()};
  panels.Zero();
  centers.Zero();
  fast.quantize_batch(in, integers, centers.get());

  const Scratch<float> summaries(3 * plan.tiles * plan.padded_batch);
  Tallies<float> tallies(plan, out);
  const auto part_of = [&](int64_t part, int thread) {
    return FastForwardPart{plan.Part(part, thread),
                           tallies.Of(thread),
                           {static_cast<int16_t*>(out.logits), logit_steps.data()},
                           integers,
                           longest,
                           centers.get() + thread * kTileRows * words,
                           summaries.get()};
  };
  ParallelFor(plan.parts, plan.threads,
              [&](int64_t part, int thread) { fast.score(part_of(part, thread)); });
  const int64_t lanes = plan.panel / 2;
  ParallelFor(CeilDiv(in.batch, lanes), plan.threads,
              [&](int64_t vector, int thread) { fast.rescore(part_of(0, thread), vector * lanes); });
  tallies.Write();
}

void FastBackward(const HeadInputs& in, const HeadBackwardArgs& args, int threads) {
  const HeadPlan<float> plan(in, args.nearest_index, threads, kMostParts);
  const Upstream<float> upstream(plan, args);
  const std::vector<float> logit_steps = LogitSteps(plan);
  const int64_t share = in.batch * plan.padded_features, masses_size = kMassCount * plan.padded_batch;
  const int64_t entries_size = kTileRows * plan.logit_stride, sure_size = in.batch * (1 + in.nearest);
  const int64_t words_size = plan.padded_batch + FastBackwardPart::kSpareWords;
  const Scratch<float> shares(plan.parts * share);
  const Scratch<GradientEntry> entries(plan.threads * entries_size);
  const Scratch<SureEntry> sure_entries(plan.threads * sure_size);
  const Scratch<uint32_t> words(plan.threads * words_size);
  std::vector<double> masses(plan.parts * masses_size);
  float* const d_embeddings = static_cast<float*>(args.d_embeddings);
  std::fill_n(d_embeddings, in.batch * in.features, 0.0f);

  const FastBatch batch{static_cast<int16_t*>(const_cast<void*>(args.logits)), logit_steps.data()};
  ParallelFor(plan.parts, plan.threads, [&](int64_t part, int thread) {
    plan.simd.fast.backward({plan.Part(part, thread), upstream.get(), batch, part,
                             entries.get() + thread * entries_size,
                             sure_entries.get() + thread * sure_size,
                             words.get() + thread * words_size, shares.get() + part * share,
                             masses.data() + part * masses_size});
  });

  const int64_t bytes_per_example = plan.parts * plan.padded_features * sizeof(float);
  ParallelRanges(in.batch, bytes_per_example, plan.threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      double mass[kMassCount] = {};
      for (int64_t k = 0; k < plan.parts * kMassCount; ++k) {
        mass[k % kMassCount] += masses[k * plan.padded_batch + i];
      }
      // Where the centers are alike, the target's term cancels nearly all of the others', and an
      // error in their total weight would swamp the rest. This ratio estimator removes it, at a
      // bias below tau. It fades out where the weights differ in sign.
      const double missing = mass[kWholeMass] - mass[kKeptMass], size = mass[kKeptMagnitude];
      const float factor = 1 + (size == 0 ? 0 : missing / size * (mass[kKeptMass] / size));
      float* const sum = shares.get() + i * plan.padded_features;
      for (int64_t part = 1; part < plan.parts; ++part) {
        for (int64_t d = 0; d < in.features; ++d) sum[d] += sum[part * share + d];
      }
      for (int64_t d = 0; d < in.features; ++d) d_embeddings[i * in.features + d] += factor * sum[d];
    }
  });
}

}  // namespace flowext
