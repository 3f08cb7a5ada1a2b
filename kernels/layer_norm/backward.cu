// Gradients of the fused layer norm. A block takes one segment (blockIdx.x) of rows in turn, and
// leaves its sums for the parameter gradients to column_sums. Where a row has several segments and
// no cluster holds them, row_sums runs first.
#include "layer_norm/cluster.cuh"

// The two gradients are null if they are not needed.
struct Arguments {
  Problem problem;
  const Output* grad_output;
  const Z* grad_z;
  const Z* z;
  const Weight* weight;
  const Acc* stats;
  Input* grad_input;
  Residual* grad_residual;
  Acc* partials;        // [parameter][blockIdx.y][column]
  Pair<Acc>* row_sums;  // [row][segment]
};

enum Parameter { kWeight, kBias, kInputBias, kParameters };

DEVICE constexpr bool is_needed(int parameter) { return NEEDED_PARAMETERS >> parameter & 1; }

// A thread's sums over its rows. Those that would spill from its registers are in shared memory.
struct ColumnSums {
  static constexpr int kPerVector = kVectorBytes / sizeof(Acc);
  Acc in_registers[kParameters][kChunks][kLanes] = {};

  DEVICE ColumnSums() {
#pragma unroll
    for (int i = 0; i < SHARED_SUMS * kWholeChunks * kLanes; ++i) in_shared(i) = 0;
  }

  DEVICE Acc& operator()(int parameter, int chunk, int lane) {
    const int place = __popc(NEEDED_PARAMETERS >> (parameter + 1));  // Among the needed, from the last.
    const bool is_shared = is_needed(parameter) && place < SHARED_SUMS && chunk < kWholeChunks;
    return is_shared ? in_shared((place * kWholeChunks + chunk) * kLanes + lane) : in_registers[parameter][chunk][lane];
  }

  static DEVICE Acc& in_shared(int i) {
    extern __shared__ __align__(kVectorBytes) Acc vectors[][kThreads][kPerVector];
    return vectors[i / kPerVector][threadIdx.x][i % kPerVector];
  }
};

// Adds up the block's rows in a fixed order, and writes the sums to its partials.
DEVICE void flush(const Arguments& a, int segment, int head, ColumnSums& sums) {
  constexpr int kColumns = kRowThreads * kLanes;
  __shared__ Acc by_row[kBlockRows][kColumns + kColumns / kWarp];
  const int thread = threadIdx.x % kRowThreads;
  const auto entry = [&](int row, int i) -> Acc& { return by_row[row][i + i / kWarp]; };
#pragma unroll
  for (int p = 0; p < kParameters; ++p) {
    if (!is_needed(p)) continue;
    Acc* partials = a.partials + (int64(p) * gridDim.y + blockIdx.y) * a.problem.width;
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      const bool is_edge = k == kWholeChunks;
      __syncthreads();
#pragma unroll
      for (int j = 0; j < (is_edge ? 1 : kLanes); ++j)
        entry(threadIdx.x / kRowThreads, is_edge ? thread : column_of(thread, j)) = sums(p, k, j);
      __syncthreads();
      for (int i = threadIdx.x; i < kColumns; i += kThreads) {
        const int in_body = segment * kSegment + k * kColumns + i;
        const int column = is_edge ? edge_column(a.problem, head, segment, i) : head + in_body;
        if (is_edge ? column >= a.problem.width : in_body >= body_of(a.problem)) break;
        Acc sum = 0;
#pragma unroll 8
        for (int row = 0; row < kBlockRows; ++row) sum += entry(row, i);
        partials[column] = sum;
      }
    }
  }
}

// Starts the next row on its way to L2. The sums leave no registers to load it into.
template <class T>
DEVICE void prefetch(const T* matrix, const Place& place) {
  const int ahead = kAligned ? 0 : place.vector - place.column;
  if (place.left > 0 && ahead < place.left) prefetch(matrix + place.offset + ahead);
}

// A thread's share of one segment of a row.
template <Cache kCache>
struct Segment {
  const Arguments& a;
  const int64 row;
  const int index;
  Acc mean, rstd;
  Chunk<Output> grad_output[kChunks];
  Chunk<Z> z[kChunks];

  DEVICE Segment(const Arguments& a, int64 row, int index) : a(a), row(row), index(index) {
    mean = !kRms && row < a.problem.rows ? a.stats[row] : 0;
    rstd = row < a.problem.rows ? a.stats[a.problem.rows + row] : 0;
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      grad_output[k] = place(k).template load<true, kCache>(a.grad_output);
      z[k] = place(k).template load<true, kCache>(a.z);
    }
  }

  DEVICE Place place(int chunk) const { return Place(a.problem, row, index, chunk); }

  // Calls visit(lane, normalised value, gradient at the normalised value).
  template <class Visit>
  DEVICE void for_lanes(int k, Visit visit) const {
    const Chunk<Weight> weight = place(k).template load_parameter<HAS_WEIGHT>(a.weight);
#pragma unroll
    for (int j = 0; j < kLanes; ++j)
      if (place(k).may_have(j)) visit(j, (Acc(z[k][j]) - mean) * rstd, Acc(grad_output[k][j]) * gain(weight, j));
  }

  // Of g and g * normalised, over the thread's share.
  DEVICE Pair<Acc> sums() {
    Pair<Acc> mine = {};
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      for_lanes(k, [&](int, Acc normalised, Acc g) { mine += {g, g * normalised}; });
      if (kWholeChunks > 2 && !place(k).is_edge) forget_unpacked(grad_output[k]), forget_unpacked(z[k]);
    }
    return mine;
  }
};

#if SEGMENTED
// Last rows first, so that the main kernel finds its first ones in L2.
extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    syncnorm_layer_norm_row_sums(const Arguments a) {
  const unsigned block = gridDim.x - 1 - blockIdx.x, segments = (body_of(a.problem) - 1) / kSegment + 1;
  const int64 row = int64(block / segments) * kBlockRows + threadIdx.x / kRowThreads;
  const Pair<Acc> sums = row_sum(Segment<Cache::kKeep>(a, row, block % segments).sums(), 0);
  if (row < a.problem.rows && threadIdx.x % kRowThreads == 0) a.row_sums[row * segments + block % segments] = sums;
}
#endif

// What row_sums has found for the row. A warp lies within one row.
DEVICE Pair<Acc> sum_segments(const Arguments& a, int64 row) {
  const auto term = [&](int segment) { return a.row_sums[row * gridDim.x + segment]; };
  return lane_sum(strided_sum<1>(threadIdx.x % kWarp, row < a.problem.rows ? gridDim.x : 0, kWarp, term), kWarp);
}

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(kThreads, BLOCKS_PER_SM)
    syncnorm_layer_norm_backward(const Arguments a) {
  const Problem& problem = a.problem;
  const int index = kSegmented || kCluster > 1 ? blockIdx.x : 0;
  const int64 stride = int64(gridDim.y) * kBlockRows;
  const Acc share = problem.share;
  ColumnSums sums;
  Cluster cluster;
  const uint64 seed = kDropout ? *problem.seed : 0;

  // A thread's sums are for fixed columns, so a block's rows must have one head. kPeriod divides
  // gridDim.y, unless each row has a block of its own.
  const int64 start = int64(blockIdx.y / kPeriod) * kPeriod * kBlockRows + blockIdx.y % kPeriod;
  unsigned rows_done = 0;
  for (int64 first = start; first < problem.rows; first += stride, ++rows_done) {
    const int64 row = first + threadIdx.x / kRowThreads * kPeriod;
    const Acc scale = scale_of(problem, row);
    Segment<Cache::kStream> segment(a, row, index);
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      const Place next(problem, row + stride, index, k);
      prefetch(a.grad_output, next);
      prefetch(a.z, next);
      if (HAS_GRAD_Z) prefetch(a.grad_z, next);
    }
    Pair<Acc> means;
    if constexpr (kSegmented) means = sum_segments(a, row);
    else if constexpr (kCluster > 1) means = cluster.sum(segment.sums(), rows_done);
    else means = row_sum(segment.sums(), rows_done % 2);
    means = {kRms ? 0 : means.first * share, means.second * share};

#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      const Place place = segment.place(k);
      const Chunk<Z> from_z = place.load<HAS_GRAD_Z>(a.grad_z);
      Acc gradient[kLanes] = {};
      segment.for_lanes(k, [&](int j, Acc normalised, Acc g) {
        gradient[j] = (g - means.first - normalised * means.second) * segment.rstd;
        if (HAS_GRAD_Z) gradient[j] += Acc(from_z[j]);
        sums(kWeight, k, j) += Acc(segment.grad_output[k][j]) * normalised;
        sums(kBias, k, j) += Acc(segment.grad_output[k][j]);
      });
      place.store(a.grad_residual, Chunk<Residual>::of(gradient));
      apply_dropout(problem, seed, place, scale, gradient);
      place.store(a.grad_input, Chunk<Input>::of(gradient));
#pragma unroll
      for (int j = 0; j < kLanes; ++j)
        if (place.may_have(j)) sums(kInputBias, k, j) += gradient[j];
    }
  }
  flush(a, index, head_of(problem, start), sums);
}
