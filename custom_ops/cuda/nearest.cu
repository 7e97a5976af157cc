// Each example's largest other logits: first those of each segment, then the largest of those.
#include "cuda/segments.cuh"

namespace flowext::gpu {
namespace {

// A key orders classes by logit, and equals by the lower class. No class has this one.
constexpr uint64_t kNoKey = 0;
constexpr uint32_t kSign = 0x80000000, kNan = 0x7fc00000;

__device__ inline uint64_t KeyOf(float logit, int64_t index) {
  const uint32_t bits = logit != logit ? kNan : logit == 0 ? 0 : __float_as_uint(logit);
  return uint64_t{bits & kSign ? ~bits : bits | kSign} << 32 | ~static_cast<uint32_t>(index);
}

__device__ inline float LogitOf(uint64_t key) {
  const uint32_t ordered = static_cast<uint32_t>(key >> 32);
  return key == kNoKey ? kNoLogit : __uint_as_float(ordered & kSign ? ordered ^ kSign : ~ordered);
}

__device__ inline int64_t ClassOf(uint64_t key) {
  return key == kNoKey ? -1 : int64_t{~static_cast<uint32_t>(key)};
}

// Has one thread call `emit(place, key)` for the team's `count` largest keys, in order.
//
// `for_each(visit)` shows a thread its own keys. Each thread offers its largest, and only the one
// whose offer was taken looks again.
template <typename ForEach, typename Emit>
__device__ inline void Select(const Team& team, int64_t count, ForEach for_each, Emit emit) {
  uint64_t offer = UINT64_MAX, taken = UINT64_MAX;
  for (int64_t place = 0; place < count; ++place) {
    if (offer == taken && taken != kNoKey) {
      offer = kNoKey;
      for_each([&](uint64_t key) { offer = key < taken && key > offer ? key : offer; });
    }
    taken = team.Max(offer);
    if (team.rank == 0) emit(place, taken);
  }
}

template <typename Z>
__global__ void __launch_bounds__(kBlock)
    CandidateKernel(ScoreArgs args, int64_t segments, int team_size, int64_t each, uint64_t* keys) {
  const Team team(team_size);
  for (int64_t index = team.first; index < args.batch * segments; index += team.stride) {
    const Segment<Z> segment(args, segments, index);
    const auto for_each = [&](auto visit) {
      segment.ForEachOther(
          team, [&](int64_t j, float z) { visit(KeyOf(segment.Changed(z), segment.begin + j)); });
    };
    Select(team, each, for_each, [&](int64_t at, uint64_t key) { keys[index * each + at] = key; });
  }
}

__global__ void __launch_bounds__(kBlock)
    ChoiceKernel(int64_t batch, int64_t candidates, int team_size, const uint64_t* keys,
                 int64_t count, float* nearest, int64_t* index) {
  const Team team(team_size);
  for (int64_t i = team.first; i < batch; i += team.stride) {
    const auto for_each = [&](auto visit) {
      const uint64_t* const own = keys + i * candidates;
      for (int64_t at = team.rank; at < candidates; at += team.size) visit(own[at]);
    };
    Select(team, count, for_each, [&](int64_t at, uint64_t key) {
      nearest[i * count + at] = LogitOf(key), index[i * count + at] = ClassOf(key);
    });
  }
}

int64_t KeptOfSegment(int64_t classes, int64_t count) {
  return std::min(std::min(count, classes), kSegmentClasses);
}

}  // namespace

int64_t NearestScratchSize(int64_t batch, int64_t classes, int64_t count) {
  return batch * SegmentCount(classes) * KeptOfSegment(classes, count);
}

cudaError_t NearestClasses(const ScoreArgs& args, int64_t count, float* nearest, int64_t* index,
                           uint64_t* scratch, cudaStream_t stream) {
  if (args.classes > UINT32_MAX) return cudaErrorInvalidValue;
  if (count == 0) return cudaSuccess;
  const int64_t segments = SegmentCount(args.classes), each = KeptOfSegment(args.classes, count);
  const cudaError_t error = WithLogits(args, [&](auto logit) {
    const int team_size = TeamSizeFor(args.classes);
    return Launch(CandidateKernel<decltype(logit)>, args.batch * segments * team_size, stream, args,
                  segments, team_size, each, scratch);
  });
  if (error != cudaSuccess) return error;
  const int team_size = TeamSizeFor(segments * each);
  return Launch(ChoiceKernel, args.batch * team_size, stream, args.batch, segments * each,
                team_size, static_cast<const uint64_t*>(scratch), count, nearest, index);
}

}  // namespace flowext::gpu
