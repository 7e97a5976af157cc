// Checks `fused_scale_tril` and the causal softmax.
#include <cmath>

#include "cpu/causal_softmax.h"
#include "cuda/check/harness.h"

namespace flowext::check {
namespace {

struct Shape {
  int64_t matrices, rows, columns, diagonal;
  // Matrices of no interest that come first on the device, to reach large indices.
  int64_t skipped = 0;

  int64_t size() const { return matrices * rows * columns; }
  int64_t first() const { return skipped * rows * columns; }
};

// Where the arrays start, in elements past an aligned address, and whether `out` is its source.
struct Layout {
  int x, other;
  bool in_place;
};
constexpr Layout kLayouts[] = {{0, 0, false}, {0, 0, true}, {1, 3, false}, {3, 2, true}};

std::vector<Shape> Shapes(const Options& options, DType dtype) {
  // Around a pack, a warp's packs, the change from warps to blocks, and a block's packs.
  std::vector<Shape> shapes = {
      {0, 3, 3, 0},       {2, 0, 3, 0},         {2, 3, 0, 0},          {1, 1, 1, 0},
      {5, 3, 2, 0},       {3, 7, 7, -2},        {2, 8, 8, 0},          {2, 9, 33, 3},
      {1, 31, 31, 0},     {1, 3, 5, INT64_MAX}, {1, 3, 5, INT64_MIN},  {2, 3, 129, 125},
      {1, 3, 1024, 1020}, {2, 3, 1025, 1022},   {1, 5, 2500, 2100},    {1, 2, 2049, -1},
      {1, 5, 9, 1, 40}};
  if (options.small) return shapes;
  // More rows and more packs than a grid has threads for.
  shapes.insert(shapes.end(), {{9000, 32, 33, 0}, {1, 8, 300001, 299990}});
  if (options.has_memory && dtype == DType::kFloat16) shapes.push_back({1, 1000, 1100, 5, 2000});
  return shapes;
}

std::string Describe(const char* op, DType dtype, const Shape& shape, const Layout& layout) {
  return Format("%s %s (%ld, %ld, %ld), diagonal %ld, shifts %d and %d%s", op, NameOf(dtype),
                shape.skipped + shape.matrices, shape.rows, shape.columns, shape.diagonal, layout.x,
                layout.other, layout.in_place ? ", in place" : "");
}

void CheckTrilCase(DType dtype, const Shape& shape, const Layout& layout) {
  Begin(Describe("fused_scale_tril", dtype, shape, layout));
  Array x = Array::Random(dtype, shape.size(), -4, 4), y(dtype, x.size);
  for (int64_t i = 5; i < x.size; i += 37) x.Set(i, i % 2 ? NAN : INFINITY);
  const Array scale = Array::Of(dtype, {1.7f}), fill = Array::Of(dtype, {-3});
  TrilArgs args{dtype,        shape.matrices, shape.rows, shape.columns, shape.diagonal,
                scale.data(), fill.data(),    x.data(),   y.data()};
  if (x.size > 0) FusedScaleTril(args, kCpuThreads);

  const int64_t all = shape.first() + x.size;
  Device d_x(dtype, all, layout.x), d_y(dtype, layout.in_place ? 0 : all, layout.other);
  const Device d_scale(scale), d_fill(fill), &out = layout.in_place ? d_x : d_y;
  d_x.Write(x, shape.first());
  args.matrices += shape.skipped;
  args.scale = d_scale.data(), args.fill = d_fill.data();
  args.x = d_x.data(), args.y = out.data();
  Require(gpu::FusedScaleTril(args, Stream()), "launching");
  Expect("y", out.Read(shape.first(), x.size), y, 0);
}

struct Softmax {
  float scale, fill;
  double rate;
  uint64_t start;
  bool extreme;  // With NaN, infinities, and logits that differ hugely.
};
constexpr Softmax kSoftmaxes[] = {{0.7f, -INFINITY, 0, 0, false},
                                  {1.3f, -INFINITY, 0.3, 0, false},
                                  {-0.9f, 0.5f, 0.5, (uint64_t{1} << 34) - 5, false},
                                  {1.1f, -INFINITY, 0.25, 2, true},
                                  {1.1f, -200, 0, 0, true}};

void AddExtremes(const Shape& shape, Array& x, Array& dy) {
  const float huge = x.dtype == DType::kFloat16 ? 6e4f : 3e30f;
  for (int64_t at = 0, row = 0; at < x.size; at += shape.columns, ++row) {
    const int64_t cell = at + RandomBits() % shape.columns;
    if (row % 6 == 0) x.Set(at, NAN);
    if (row % 6 == 1) x.Set(cell, -INFINITY), dy.Set(cell, INFINITY);
    if (row % 6 == 2) x.Set(at, huge), dy.Set(at, 0);
    for (int64_t j = 0; row % 6 == 3 && j < shape.columns; ++j) x.Set(at + j, -INFINITY);
    if (row % 6 == 4) x.Set(at + shape.columns - 1, NAN);
    if (row % 6 == 5) x.Set(cell, INFINITY);
  }
}

void CheckCausalCase(DType dtype, const Shape& shape, const Layout& layout, const Softmax& how) {
  Begin(Describe("causal_softmax", dtype, shape, layout) +
        Format(", fill %g, rate %g%s", how.fill, how.rate, how.extreme ? ", extremes" : ""));
  Array x = Array::Random(dtype, shape.size(), -2, 2), dy = Array::Random(dtype, x.size, -1, 1);
  if (how.extreme) AddExtremes(shape, x, dy);
  const RandomStream stream{RandomBits(), RandomBits()};
  const Device words(Array::Integers({int64_t(stream.key), int64_t(stream.call)}));
  const Device scalars(Array::Of(DType::kFloat32, {how.scale, how.fill}));
  const int64_t first = shape.first(), all = first + x.size;

  for (const bool backward : {false, true}) {
    Array expected(dtype, x.size);
    if (x.size > 0) {
      CausalSoftmax({dtype, shape.matrices, shape.rows, shape.columns, shape.diagonal, &how.scale,
                     &how.fill, how.rate, stream, how.start + first, x.data(),
                     backward ? dy.data() : nullptr, expected.data()},
                    kCpuThreads);
    }
    Device d_x(dtype, all, layout.x), d_dy(dtype, backward ? all : 0, layout.other);
    const Device fresh(dtype, layout.in_place ? 0 : all, layout.other);
    const Device& out = !layout.in_place ? fresh : backward ? d_dy : d_x;
    d_x.Write(x, first);
    if (backward) d_dy.Write(dy, first);
    Require(gpu::CausalSoftmax(
                {dtype, shape.skipped + shape.matrices, shape.rows, shape.columns, shape.diagonal,
                 scalars.data<float>(), scalars.data<float>() + 1, float(how.rate),
                 float(1 / (1 - how.rate)), words.data<uint64_t>(), how.start, d_x.data(),
                 backward ? d_dy.data() : nullptr, out.data()},
                Stream()),
            "launching");
    Array actual = out.Read(first, x.size);
    if (!backward) {
      // Each probability by itself, so one cell of the mask that differs is a failure.
      Expect("y", actual, expected, 2e-5, 1);
      continue;
    }
    // Gradients are differences, which cancel. The terms' size sets their error.
    for (int64_t i = 0; i < x.size; ++i) {
      if (std::abs(actual.Get(i) - expected.Get(i)) < 2e-6 / shape.columns) {
        actual.Set(i, static_cast<float>(expected.Get(i)));
      }
    }
    Expect("dx", actual, expected, 2e-5);
  }
}

}  // namespace

void CheckTril(const Options& options) {
  for (const DType dtype : kFloats) {
    for (const Shape& shape : Shapes(options, dtype)) {
      for (const Layout& layout : kLayouts) CheckTrilCase(dtype, shape, layout);
    }
  }
}

void CheckCausal(const Options& options) {
  size_t turn = 0;  // Five settings take turns with four layouts, so each meets each.
  for (const DType dtype : kFloats) {
    for (const Shape& shape : Shapes(options, dtype)) {
      for (const Softmax& how : kSoftmaxes) {
        CheckCausalCase(dtype, shape, kLayouts[turn++ % 4], how);
      }
    }
  }
}

}  // namespace flowext::check
