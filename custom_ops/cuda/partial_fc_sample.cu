// The CPU kernel's sample, with all the steps of Floyd's algorithm at once.
//
// The number of distinct labels stays on the device, so each launch is sized by a bound on it.
#include "cuda/launchers.h"
#include "cuda/threads.cuh"

namespace flowext::gpu {
namespace {

using Step = unsigned long long;  // The type that the atomic functions take.
constexpr Step kNoStep = ~Step{0};
constexpr int64_t kNoClass = INT64_MAX;

struct Work : SampleArgs {
  int64_t* firsts;         // (batch): each label at its first place, else kNoClass.
  int64_t* positives;      // (batch): the distinct labels, ascending.
  int64_t* num_positives;  // One element.
  Step* table;             // (2^table_bits): open addressing, never more than half full.
  int table_bits;
};

int TableBits(int64_t num_sample) {
  int bits = 1;
  while ((int64_t{1} << bits) < 2 * num_sample) ++bits;
  return bits;
}

__device__ bool IsClass(const Work& work, int64_t label) {
  return label >= 0 && label < *work.num_classes && work.num_sample <= *work.num_classes;
}

// A warp counts the `values` that pass `test`. Sorting by counting is quadratic in the batch, but
// takes two launches whatever its size.
template <typename Test>
__device__ int64_t Count(const Team& team, const int64_t* values, int64_t size, Test test) {
  int64_t count = 0;
  for (int64_t k = team.rank; k < size; k += kWarp) count += test(values[k]);
  return team.Sum(count);
}

__global__ void __launch_bounds__(kBlock) MarkFirsts(Work work) {
  const Team team(kWarp);
  for (int64_t i = team.first; i < work.batch; i += team.stride) {
    const int64_t label = work.labels[i];
    const int64_t earlier = Count(team, work.labels, i, [=](int64_t l) { return l == label; });
    if (team.rank == 0) work.firsts[i] = earlier == 0 && IsClass(work, label) ? label : kNoClass;
  }
}

// The item after the last label counts all the positives.
__global__ void __launch_bounds__(kBlock) PlacePositives(Work work) {
  const Team team(kWarp);
  for (int64_t i = team.first; i <= work.batch; i += team.stride) {
    const int64_t label = i < work.batch ? work.labels[i] : kNoClass;
    const int64_t place =
        Count(team, work.firsts, work.batch, [=](int64_t first) { return first < label; });
    if (team.rank != 0) continue;
    if (i == work.batch) {
      *work.num_positives = place;
      continue;
    }
    if (work.firsts[i] != kNoClass) work.positives[place] = label;
    const bool fits = IsClass(work, label) && place < work.num_sample;
    work.mapped[i] = fits ? place : label == -1 ? -1 : work.num_sample;
  }
}

// Step i draws a rank among the negatives from [0, top + i], and takes top + i if that is taken.
// The table holds, for each rank that is drawn, the first step to draw it.
class Floyd {
 public:
  __device__ explicit Floyd(const Work& work)
      : is_possible(work.num_sample <= *work.num_classes),
        num_positives(*work.num_positives),
        top_(is_possible ? *work.num_classes - work.num_sample : 0),
        bits_(work.random_bits),
        table_(work.table),
        table_bits_(work.table_bits) {}

  // A cell never changes its rank once it has one, so the outcome does not depend on the order.
  __device__ void Record(Step step) const {
    const int64_t rank = Draw(step);
    for (uint64_t at = Home(rank);; at = Next(at)) {
      const Step holder = atomicCAS(&table_[at], kNoStep, step);
      if (holder == kNoStep) return;
      if (Draw(holder) != rank) continue;
      atomicMin(&table_[at], step);
      return;
    }
  }

  // A draw is taken if an earlier step drew it, or fell back on it. The second case follows a chain
  // of ever earlier steps, each uniform among those before, so it ends after about log(step) links.
  __device__ int64_t Pick(int64_t step) const {
    const int64_t drawn = Draw(step);
    for (int64_t link = step, rank = drawn;; rank = Draw(link)) {
      if (FirstToDraw(rank) < static_cast<Step>(link)) return top_ + step;
      if (rank < top_ || rank == top_ + link) return drawn;
      link = rank - top_;
    }
  }

  const bool is_possible;
  const int64_t num_positives;

 private:
  __device__ int64_t Draw(int64_t step) const {
    return (bits_[num_positives + step] & INT64_MAX) % (top_ + step + 1);
  }

  // `rank` must have been recorded, by an earlier launch.
  __device__ Step FirstToDraw(int64_t rank) const {
    uint64_t at = Home(rank);
    while (Draw(table_[at]) != rank) at = Next(at);
    return table_[at];
  }

  __device__ uint64_t Home(int64_t rank) const {
    return (static_cast<uint64_t>(rank) * 0x9E3779B97F4A7C15ull) >> (64 - table_bits_);
  }
  __device__ uint64_t Next(uint64_t at) const { return (at + 1) & ((1ull << table_bits_) - 1); }

  const int64_t top_;
  const int64_t* const bits_;
  Step* const table_;
  const int table_bits_;
};

__global__ void __launch_bounds__(kBlock) RecordDraws(Work work) {
  const Floyd floyd(work);
  const int64_t steps = floyd.is_possible ? work.num_sample - floyd.num_positives : 0;
  for (int64_t step = ThreadIndex(); step < steps; step += ThreadCount()) floyd.Record(step);
}

// Adds the number of positives that come before the negative class of this rank.
__device__ int64_t RankToClass(int64_t rank, const int64_t* positives, int64_t num_positives) {
  int64_t low = 0, high = num_positives;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (positives[middle] - middle <= rank) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return rank + low;
}

__global__ void __launch_bounds__(kBlock) WriteSample(Work work) {
  const Floyd floyd(work);
  const int64_t found = floyd.num_positives;
  for (int64_t place = ThreadIndex(); place < work.num_sample; place += ThreadCount()) {
    if (!floyd.is_possible) {
      work.sampled[place] = -1;
    } else if (place < found) {
      work.sampled[place] = work.positives[place];
    } else {
      work.sampled[place] = RankToClass(floyd.Pick(place - found), work.positives, found);
    }
  }
}

}  // namespace

int64_t SampleScratchSize(int64_t batch, int64_t num_sample) {
  return 2 * batch + 1 + (int64_t{1} << TableBits(num_sample));
}

cudaError_t PartialFcSample(const SampleArgs& args, cudaStream_t stream) {
  int64_t* const count = args.scratch + 2 * args.batch;
  const Work work{args,  args.scratch, args.scratch + args.batch,
                  count, reinterpret_cast<Step*>(count + 1), TableBits(args.num_sample)};
  cudaError_t error = cudaMemsetAsync(work.table, 0xff, sizeof(Step) << work.table_bits, stream);
  if (error == cudaSuccess) error = Launch(MarkFirsts, args.batch * kWarp, stream, work);
  if (error == cudaSuccess) error = Launch(PlacePositives, (args.batch + 1) * kWarp, stream, work);
  if (error == cudaSuccess) error = Launch(RecordDraws, args.num_sample, stream, work);
  if (error == cudaSuccess) error = Launch(WriteSample, args.num_sample, stream, work);
  return error;
}

}  // namespace flowext::gpu
