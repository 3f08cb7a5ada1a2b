// How the threads of a layer-norm kernel hold a row, and what both directions share.
//
// kRowThreads threads hold a segment of a row in registers, kChunks chunks each. Mostly that is
// the whole row. Unless kSegmented, all segments are held at once, and memory is read once.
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
constexpr bool kPeeled = PEELED;
constexpr int kWholeChunks = CHUNKS;
constexpr int kChunks = kWholeChunks + kPeeled;  // With the edge, if there is one.
constexpr int kRowThreads = ROW_THREADS;
constexpr int kBlockRows = BLOCK_ROWS;
constexpr int kThreads = kRowThreads * kBlockRows;
constexpr int kSegment = kRowThreads * kWholeChunks * kLanes;
constexpr bool kSegmented = SEGMENTED;
constexpr int kLeastColumns = LEAST_COLUMNS, kMostColumns = MOST_COLUMNS;  // Of any segment.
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

// Where rows do not start on a vector, they start on a piece of kPiece elements. Neighbouring
// threads then take neighbouring pieces, so that each instruction still moves whole cache lines: a
// team holds the same columns as it would in vectors, but dealt out in turn.
constexpr int kPiece = PIECE;
constexpr bool kAligned = kPiece == kLanes;
constexpr int kTeam = kRowThreads < kWarp ? kRowThreads : kWarp;
constexpr int kStride = kTeam * kPiece;

// The column of a thread's lane, among those that the row's threads hold in one chunk.
DEVICE int column_of(unsigned thread, int lane) {
  if (kAligned) return thread * kLanes + lane;
  return thread / kTeam * kTeam * kLanes + thread % kTeam * kPiece + lane / kPiece * kStride + lane % kPiece;
}

// Or else such a row is peeled. Its body starts at its first aligned element, after a head of fewer
// than kLanes, and is moved in whole vectors. Head and tail make an extra chunk, the edge, with one
// element for each of the first threads. Rows that are kPeriod apart have the same head.
constexpr int kPeriod = kPeeled ? kLanes : 1;
static_assert(!kPeeled || (kAligned && !kDropout && kRowThreads >= 2 * kLanes));

DEVICE int head_of(const Problem& problem, int64 row) { return -(unsigned(row) * problem.width) % kPeriod; }

// Short enough to fit after any head, with a whole vector of the parameters to spare.
DEVICE int body_of(const Problem& problem) { return kPeeled ? (problem.width & -kLanes) - kLanes : problem.width; }

// The edge belongs to the first segment. A thread without an element gets a column beyond the row.
DEVICE int edge_column(const Problem& problem, int head, int segment, int thread) {
  return segment ? problem.width : thread < head ? thread : thread + body_of(problem);
}

// One chunk of a row. Beyond the tensor it has no lanes: it loads zeros and stores nothing.
// A null matrix is not stored to.
struct Place {
  int64 row, offset;
  int column, left;  // Of the first lane, and the columns from there on.
  int least, most;   // Bounds on `left` that the compiler knows, which spare most lanes a test.
  bool is_in_tensor, is_edge;
  int vector;        // The first column that it would hold if rows were aligned.
  int head;          // The columns before the row's body.

  DEVICE Place(const Problem& problem, int64 row, int segment, int chunk, bool is_full = false) : row(row) {
    const int first = chunk * kRowThreads * kLanes, thread = threadIdx.x % kRowThreads;
    const int in_body = segment * kSegment + first + column_of(thread, 0);
    is_in_tensor = row < problem.rows;
    is_edge = chunk == kWholeChunks;
    head = head_of(problem, row);
    column = is_edge ? edge_column(problem, head, segment, thread) : head + in_body;
    vector = segment * kSegment + first + thread * kLanes;
    offset = row * problem.width + column;
    left = !is_in_tensor ? 0 : is_edge ? problem.width - column : body_of(problem) - in_body;
    least = (is_full ? kSegment : kLeastColumns) - first - column_of(kRowThreads - 1, 0);
    most = kMostColumns - first;
  }

  DEVICE bool may_have(int lane) const { return is_edge ? lane == 0 : lane / kPiece * kStride < most; }

  DEVICE bool has(int lane) const {
    const int piece = lane / kPiece * kStride;
    return piece < least ? is_in_tensor : may_have(lane) && piece < left;
  }

  template <Cache kCache, class T>
  DEVICE Chunk<T> read(const T* base, int64 index) const {
    if (is_edge) return Chunk<T>::load_lanes(base + index, has(0));
    if constexpr (kAligned) return has(0) ? Chunk<T>::template load<kCache>(base + index) : Chunk<T>{};
    else return Chunk<T>::template load_pieces<kPiece, kStride>(base + index, [&](int j) { return has(j); });
  }

  template <bool kExists = true, Cache kCache = Cache::kStream, class T>
  DEVICE Chunk<T> load(const T* matrix) const {
    return kExists ? read<kCache>(matrix, offset) : Chunk<T>{};
  }

  template <bool kExists, class T>
  DEVICE Chunk<T> load_parameter(const T* parameter) const {
    if constexpr (kExists && kPeeled) {
      if (!is_edge) return has(0) ? Chunk<T>::load_shifted(parameter + vector, head) : Chunk<T>{};
    }
    return kExists ? read<Cache::kKeep>(parameter, column) : Chunk<T>{};
  }

  template <class T>
  DEVICE void store(T* matrix, const Chunk<T>& values) const {
    if (!matrix || !has(0)) return;
    if (is_edge) values.store_lanes(matrix + offset, 1);
    else if constexpr (kAligned) values.store(matrix + offset);
    else values.template store_pieces<kPiece, kStride>(matrix + offset, [&](int j) { return has(j); });
  }
};

// Makes the compiler unpack a chunk again, where keeping the unpacked values would spill.
template <class T>
DEVICE void forget_unpacked(Chunk<T>& chunk) {
  unsigned words[sizeof(chunk) / 4];
  memcpy(words, &chunk, sizeof(chunk));
#pragma unroll
  for (unsigned& word : words) asm volatile("" : "+r"(word));
  memcpy(&chunk, words, sizeof(chunk));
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

// From a bit for each lane of the thread's vector, one for each lane of its pieces.
DEVICE unsigned deal_out(unsigned bits) {
  unsigned dealt = 0;
#pragma unroll
  for (int j = 0; j < kLanes; j += kPiece) {
    const unsigned column = column_of(threadIdx.x % kTeam, j);
    dealt |= (__shfl_sync(~0u, bits, column / kLanes, kTeam) >> column % kLanes) % (1 << kPiece) << j;
  }
  return dealt;
}

// Multiplies by the dropout's factor: 0 or the scale. Returns the lanes that it kept. The whole
// warp must call it.
DEVICE unsigned apply_dropout(const Problem& problem, uint64 seed, const Place& place, Acc scale,
                              Acc (&values)[kLanes]) {
  const Draws<kLanes> draws(seed, place.row, problem.width, place.vector);
  const auto is_drawn = [&](int j) { return !kDropout || draws.exceeds(j, problem.drop_limit); };
  unsigned kept = 0;
#pragma unroll
  for (int j = 0; j < kLanes; ++j) kept |= is_drawn(j) << j;
  if (kDropout && !kAligned) kept = deal_out(kept);
#pragma unroll
  for (int j = 0; j < kLanes; ++j) values[j] = (kAligned ? is_drawn(j) : kept >> j & 1) ? values[j] * scale : 0;
  return kept;
}

// The sum over a row's threads, given to all of them. Calls must alternate `turn` between 0
// and 1, which saves a second barrier.
template <class Sum>
DEVICE Sum row_sum(Sum value, int turn) {
  value = lane_sum(value, kRowThreads < kWarp ? kRowThreads : kWarp);
  if constexpr (kRowThreads > kWarp) {
    constexpr int kWarps = (kRowThreads + kWarp - 1) / kWarp;
    __shared__ Sum by_warp[2][kBlockRows][kWarps];
    Sum* shared = by_warp[turn][threadIdx.x / kRowThreads];
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) shared[threadIdx.x % kRowThreads / kWarp] = value;
    __syncthreads();
    if constexpr (kWarps > 8) return lane_sum(lane < kWarps ? shared[lane] : Sum{}, kWarp);
    value = shared[0];
#pragma unroll
    for (int w = 1; w < kWarps; ++w) value += shared[w];
  }
  return value;
}
