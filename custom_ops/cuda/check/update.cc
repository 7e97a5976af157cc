// Checks the stages on centers against scalar loops: the units in each type, and every update rule.
#include <cmath>

#include "cuda/check/harness.h"

namespace flowext::check {
namespace {

constexpr DType kFloat = DType::kFloat32, kShort = DType::kBFloat16;

struct Case {
  int64_t classes, sub_centers, features;
  int64_t skipped = 0;  // Unused classes that come first on the device, to reach large indices.
};

struct Types {
  DType centers, slots, gradients;
};

void CheckCase(const Types& types, const Case& size, CenterAction action, int shift) {
  const int64_t classes = size.classes, each = size.sub_centers, features = size.features;
  Begin(Format("row_update %s with %s slots from %s, rule %d, shape (%ld, %ld, %ld), shift %d",
               NameOf(types.centers), NameOf(types.slots), NameOf(types.gradients),
               static_cast<int>(action), classes, each, features, shift));
  const int64_t stored = 2 * classes + 1, total = stored * each * features;
  const int64_t padded = gpu::PaddedCount(classes * each), start = size.skipped * each * features;
  const float scale = 0.5f, l1 = 0.01f, l2 = 0.1f, rate = 0.25f, decay = 0.2f, beta1 = 0.9f;
  const float beta2 = 0.99f, epsilon = 1e-3f;
  const Array d_units = Array::Random(types.gradients, padded * features, -3, 3);
  Array w = Array::Random(types.centers, total, -1, 1);
  Array m = Array::Random(types.slots, total, -1, 1);
  Array v = Array::Random(types.slots, total, 0.1f, 1);
  const int64_t is_adam = action == CenterAction::kAdam;
  Device gpu_w(types.centers, start + total, shift), gpu_m(types.slots, start + total, shift);
  Device gpu_v(types.slots, is_adam * start + total);
  gpu_w.Write(w, start), gpu_m.Write(m, start), gpu_v.Write(v, is_adam * start);

  const DType unit_dtype = types.gradients == kFloat ? kFloat : shift ? kShort : DType::kFloat16;
  Array units(unit_dtype, padded * features), d_centers(types.centers, classes * each * features);
  std::vector<int64_t> rows(classes);
  for (int64_t j = 0; j < classes * each; ++j) {
    const int64_t row = stored - 1 - j / each * 2, first = (row * each + j % each) * features;
    rows[j / each] = size.skipped + row;
    double square = 0, dot = 0;
    for (int64_t d = 0; d < features; ++d) {
      square += w.Get(first + d) * w.Get(first + d);
      dot += w.Get(first + d) * d_units.Get(j * features + d);
    }
    for (int64_t d = 0; d < features; ++d) {
      const int64_t at = first + d, used = j * features + d;
      const double old = w.Get(at), slope = (d_units.Get(used) - dot * old / square) / sqrt(square);
      units.Set(used, old / sqrt(square)), d_centers.Set(used, slope);
      const double g = scale * slope + l2 * old + l1 * ((old > 0) - (old < 0));
      const double velocity = beta1 * m.Get(at) - rate * g;
      double step = -rate * g;
      if (action == CenterAction::kMomentum) step = velocity, m.Set(at, velocity);
      if (action == CenterAction::kNesterov) step += beta1 * velocity, m.Set(at, velocity);
      if (is_adam) {
        const double mean = beta1 * m.Get(at) + (1 - beta1) * g;
        const double power = beta2 * v.Get(at) + (1 - beta2) * g * g;
        step = -rate * mean / (sqrt(power) + epsilon), m.Set(at, mean), v.Set(at, power);
      }
      w.Set(at, old + step - rate * decay * old);
    }
  }

  const Device ids(Array::Integers(rows)), from(d_units, shift), words(Array::Integers({7, shift}));
  const gpu::CenterArgs args{types.centers, size.skipped + stored, features, classes, gpu_w.data(),
                             ids.data<int64_t>(), /*epsilon=*/0, each};
  const Device gpu_units(unit_dtype, units.size, shift), returned(types.centers, d_centers.size);
  Require(gpu::UnitCenters(args, unit_dtype, padded, gpu_units.data(), Stream()), "launching");
  Expect("units", gpu_units.Read(), units, 1e-6);
  Require(gpu::UnitCentersGrad(args, {from.dtype, from.data()}, returned.data(), Stream()),
          "launching");
  Expect("d_centers", returned.Read(), d_centers, 1e-5);

  const Device hyper(Array::Of(kFloat, {scale, l1, l2, rate, decay, beta1, beta2, epsilon}));
  const gpu::UpdateArgs update{action, gpu_w.data(), types.slots, {gpu_m.data(), gpu_v.data()},
                               hyper.data<float>(), shift ? words.data<uint64_t>() : nullptr};
  Require(gpu::UpdateCenters(args, {from.dtype, from.data()}, update, Stream()), "launching");
  Expect("centers", gpu_w.Read(start, total), w, 1e-5);
  Expect("the first slot", gpu_m.Read(start, total), m, 1e-5);
  Expect("the second slot", gpu_v.Read(is_adam * start, total), v, 1e-5);
}

// Adam without a gradient shrinks all three arrays by less than half a last place.
void CheckRoundingIsUnbiased() {
  Begin("row_update, stochastic rounding");
  constexpr int64_t kRows = 32, kFeatures = 512, kSize = kRows * kFeatures;
  constexpr float kPlace = 0x1p-8f, kShares[] = {0.125f, 0.25f, 0.375f};
  std::vector<int64_t> rows(kRows + 2, kRows);  // The last two do not exist.
  for (int64_t j = 0; j <= kRows; ++j) rows[j] = j < kRows ? j : -1;
  const Array ones = Array::Of(kShort, std::vector<float>(kSize, 1));
  const Device w(ones), m(ones), v(ones), ids(Array::Integers(rows));
  const Device words(Array::Integers({3, 4})), d_units(Array(kFloat, kSize + 2 * kFeatures));
  const Device hyper(Array::Of(kFloat, {1, 0, 0, 1, kShares[0] * kPlace, 1 - kShares[1] * kPlace,
                                        1 - kShares[2] * kPlace, /*epsilon=*/1e30f}));
  const gpu::CenterArgs args{kShort, kRows, kFeatures, kRows + 2, w.data(), ids.data<int64_t>(), 0};
  const gpu::UpdateArgs update{CenterAction::kAdam, w.data(), kShort, {m.data(), v.data()},
                               hyper.data<float>(), words.data<uint64_t>()};
  Require(gpu::UpdateCenters(args, {kFloat, d_units.data()}, update, Stream()), "launching");
  const Array found[] = {w.Read(), m.Read(), v.Read()};
  for (int a = 0; a < 3; ++a) {
    for (int b = a; b < 3; ++b) {
      double both = 0;
      for (int64_t at = 0; at < kSize; ++at) both += found[a].Get(at) < 1 && found[b].Get(at) < 1;
      const double chance = a == b ? kShares[a] : kShares[a] * kShares[b];
      if (std::abs(both - chance * kSize) < 5 * sqrt(chance * kSize)) continue;
      Fail(Format("arrays %d and %d went down at %g of the elements, and should at %g", a, b,
                  both / kSize, chance));
    }
  }
}

}  // namespace

void CheckUpdate(const Options& options) {
  const Types all[] = {{kFloat, kFloat, kFloat}, {kFloat, kFloat, kShort},
                       {kShort, kShort, kFloat}, {kShort, kShort, kShort},
                       {kShort, kFloat, kFloat}, {DType::kFloat16, kFloat, kShort}};
  std::vector<Case> cases = {{0, 1, 8}, {9, 1, 31}, {3, 3, 133}, {2, 1, 516}};
  if (!options.small) cases.push_back({2001, 2, 512});
  int turn = 0;
  for (const Types& types : all) {
    for (const CenterAction action : {CenterAction::kSgd, CenterAction::kMomentum,
                                      CenterAction::kNesterov, CenterAction::kAdam}) {
      for (const Case& size : cases) CheckCase(types, size, action, ++turn % 3 != 0);
    }
  }
  if (options.has_memory) CheckCase(all[3], {3, 2, 512, 1 << 21}, CenterAction::kMomentum, 1);
  CheckRoundingIsUnbiased();
}

}  // namespace flowext::check
