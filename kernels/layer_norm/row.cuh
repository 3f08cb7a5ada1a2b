// How the threads of a layer-norm kernel hold a row, and what both directions share.
//
// kRowThreads threads hold a segment of a row in registers, kChunks vectors each. Unless
// kLooped, one segment is the whole row, and memory is read once.
#pragma once
#include "layer_norm/dropout.cuh"
#include "common/reduce.cuh"

using Input = INPUT_T;
using Output = OUTPUT_T;
using Residual = RESIDUAL_T;
using Z = Z_T;
using Weight = WEIGHT_T;
using Acc = ACCUMULATOR_T;

constexpr int kLanes = LANES;
constexpr int kChunks = CHUNKS;
constexpr int kRowThreads = ROW_THREADS;
constexpr int kBlockRows = BLOCK_ROWS;
constexpr int kThreads = kRowThreads * kBlockRows;
constexpr int kSegment = kRowThreads * kChunks * kLanes;
constexpr bool kLooped = LOOPED;
constexpr bool kAligned = ALIGNED;  // Every row of every tensor starts on a vector boundary.
constexpr bool kDropout = DROPOUT;
constexpr bool kRms = RMS;

struct Problem {
  int64 rows;
  int width;
  unsigned drop_limit;  // p * 2^32 - 1, with p rounded to 16 bits.
  double scale;         // Of the elements that are kept.
  double share;         // 1 / width.
  const uint64* seed;
  const ROW_SCALE_T* row_scale;
  int64 rows_per_scale;
};

template <class T>
using Chunk = Vector<T, kLanes>;

// One vector of a row. Beyond the tensor it has no lanes: it loads zeros and stores nothing.
// A null matrix is not stored to.
struct Place {
  int64 row, offset;
  int column;
  unsigned lanes;

  DEVICE Place(const Problem& problem, int64 row, int segment, int chunk) : row(row) {
    column = segment * kSegment + (chunk * kRowThreads + threadIdx.x % kRowThreads) * kLanes;
    offset = row * problem.width + column;
    const bool inside = row < problem.rows && column < problem.width;
    lanes = !inside ? 0 : kAligned ? Chunk<Z>::kAllLanes : first_lanes<kLanes>(problem.width - column);
  }

  DEVICE bool has(int lane) const { return kAligned ? lanes != 0 : lanes >> lane & 1; }

  template <Cache kCache, class T>
  DEVICE Chunk<T> read(const T* base, int64 index) const {
    if (!lanes) return {};
    if (kAligned) return Chunk<T>::template load<kCache>(base + index);
    return Chunk<T>::load_lanes(base + index, lanes);
  }

  template <bool kExists = true, class T>
  DEVICE Chunk<T> load(const T* matrix) const {
    return kExists ? read<kLooped ? Cache::kKeep : Cache::kStream>(matrix, offset) : Chunk<T>{};
  }

  template <bool kExists, class T>
  DEVICE Chunk<T> load_parameter(const T* vector) const {
    return kExists ? read<Cache::kKeep>(vector, column) : Chunk<T>{};
  }

  template <class T>
  DEVICE void store(T* matrix, const Chunk<T>& values) const {
    if (!matrix || !lanes) return;
    if (kAligned) values.store(matrix + offset);
    else values.store_lanes(matrix + offset, lanes);
  }
};

DEVICE int count_segments(const Problem& problem) {
  return kLooped ? (problem.width - 1) / kSegment + 1 : 1;
}

// What a normalised value is multiplied by.
DEVICE Acc gain(const Chunk<Weight>& weight, int lane) {
  return !HAS_WEIGHT ? 1 : ZERO_CENTERED ? 1 + Acc(weight[lane]) : Acc(weight[lane]);
}

// What the elements that dropout keeps are multiplied by.
DEVICE Acc scale_of(const Problem& problem, int64 row) {
  if (!HAS_ROW_SCALE || row >= problem.rows) return problem.scale;
  return Acc(problem.scale) * Acc(problem.row_scale[row / problem.rows_per_scale]);
}

// Multiplies by the dropout's factor: 0 or the scale. Returns the lanes that it kept.
DEVICE unsigned apply_dropout(const Problem& problem, uint64 seed, const Place& place, Acc scale,
                              Acc (&values)[kLanes]) {
  const Draws<kLanes> draws(seed, place.row, problem.width, place.column);
  unsigned kept = 0;
#pragma unroll
  for (int j = 0; j < kLanes; ++j) {
    const bool keep = !kDropout || draws.exceeds(j, problem.drop_limit);
    values[j] = keep ? values[j] * scale : 0;
    kept |= keep << j;
  }
  return kept;
}

// The sum over a row's threads, given to all of them. Calls must alternate `turn` between 0
// and 1, which saves a second barrier.
DEVICE Pair<Acc> row_sum(Pair<Acc> value, int turn) {
  value = lane_sum(value, kRowThreads);
  if constexpr (kRowThreads > kWarp) {
    constexpr int kWarps = (kRowThreads + kWarp - 1) / kWarp;
    __shared__ Pair<Acc> by_warp[2][kBlockRows][kWarps];
    Pair<Acc>* shared = by_warp[turn][threadIdx.x / kRowThreads];
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) shared[threadIdx.x % kRowThreads / kWarp] = value;
    __syncthreads();
    if constexpr (kWarps > 8) return lane_sum(lane < kWarps ? shared[lane] : Pair<Acc>{}, kWarp);
    value = shared[0];
#pragma unroll
    for (int w = 1; w < kWarps; ++w) value += shared[w];
  }
  return value;
}
