// Gradients of the fused layer norm. A block takes rows in turn, and leaves its sums for the
// parameter gradients to column_sums.
#include "layer_norm/row.cuh"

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
  Acc* partials;  // [parameter][block][column]
};

enum Parameter { kWeight, kBias, kInputBias, kParameters };

DEVICE constexpr bool is_needed(int parameter) { return NEEDED_PARAMETERS >> parameter & 1; }

// A thread's sums over its rows. Those that would spill from its registers are in shared memory.
struct ColumnSums {
  static constexpr int kPerVector = kVectorBytes / sizeof(Acc);
  Acc in_registers[kParameters][kChunks][kLanes] = {};

  DEVICE ColumnSums() {
#pragma unroll
    for (int i = 0; i < SHARED_SUMS * kChunks * kLanes; ++i) in_shared(i) = 0;
  }

  DEVICE Acc& operator()(int parameter, int chunk, int lane) {
    const int place = __popc(NEEDED_PARAMETERS >> (parameter + 1));  // Among the needed, from the last.
    if (!is_needed(parameter) || place >= SHARED_SUMS) return in_registers[parameter][chunk][lane];
    return in_shared((place * kChunks + chunk) * kLanes + lane);
  }

  static DEVICE Acc& in_shared(int i) {
    extern __shared__ __align__(kVectorBytes) Acc vectors[][kThreads][kPerVector];
    return vectors[i / kPerVector][threadIdx.x][i % kPerVector];
  }
};

// Adds up the block's rows in a fixed order, and moves the sums to (or onto) its partials.
DEVICE void flush(const Arguments& a, int segment, bool is_first, ColumnSums& sums) {
  constexpr int kColumns = kRowThreads * kLanes;
  __shared__ Acc by_row[kBlockRows][kColumns + kColumns / kWarp];
  const auto entry = [&](int row, int i) -> Acc& { return by_row[row][i + i / kWarp]; };
#pragma unroll
  for (int p = 0; p < kParameters; ++p) {
    if (!is_needed(p)) continue;
    Acc* partials = a.partials + (int64(p) * gridDim.x + blockIdx.x) * a.problem.width;
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kLanes; ++j) {
        entry(threadIdx.x / kRowThreads, threadIdx.x % kRowThreads * kLanes + j) = sums(p, k, j);
        sums(p, k, j) = 0;
      }
      __syncthreads();
      for (int i = threadIdx.x; i < kColumns; i += kThreads) {
        const int column = segment * kSegment + k * kColumns + i;
        if (column >= a.problem.width) break;
        Acc sum = is_first ? 0 : partials[column];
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
  if (place.lanes) asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix + place.offset));
}

// Makes the compiler unpack a chunk again, where keeping the unpacked values would spill.
template <class T>
DEVICE void forget_unpacked(Chunk<T>& chunk) {
  unsigned words[sizeof(chunk) / 4];
  memcpy(words, &chunk, sizeof(chunk));
#pragma unroll
  for (unsigned& word : words) asm volatile("" : "+r"(word));
  memcpy(&chunk, words, sizeof(chunk));
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    syncnorm_layer_norm_backward(const Arguments a) {
  const Problem& problem = a.problem;
  const int64 stride = int64(gridDim.x) * kBlockRows;
  const uint64 seed = kDropout ? *problem.seed : 0;
  const Acc share = problem.share;
  ColumnSums sums;

  int turn = 0;
  for (int64 first = int64(blockIdx.x) * kBlockRows; first < problem.rows; first += stride) {
    const int64 row = first + threadIdx.x / kRowThreads;
    const Acc mean = !kRms && row < problem.rows ? a.stats[row] : 0;
    const Acc rstd = row < problem.rows ? a.stats[problem.rows + row] : 0;
    const Acc scale = scale_of(problem, row);
    Chunk<Output> grad_output[kChunks];
    Chunk<Z> z[kChunks];

    const auto load = [&](int segment) {
#pragma unroll
      for (int k = 0; k < kChunks; ++k) {
        const Place place(problem, row, segment, k);
        grad_output[k] = place.load(a.grad_output);
        z[k] = place.load(a.z);
      }
    };
    // Calls visit(lane, normalised value, gradient at the normalised value).
    const auto for_lanes = [&](const Place& place, int k, auto visit) {
      const Chunk<Weight> weight = place.load_parameter<HAS_WEIGHT>(a.weight);
#pragma unroll
      for (int j = 0; j < kLanes; ++j)
        visit(j, (Acc(z[k][j]) - mean) * rstd, Acc(grad_output[k][j]) * gain(weight, j));
    };

    Pair<Acc> means = {};
    for (int segment = 0; segment < count_segments(problem); ++segment) {
      load(segment);
#pragma unroll
      for (int k = 0; k < kChunks && !kLooped; ++k) {
        const Place next(problem, row + stride, segment, k);
        prefetch(a.grad_output, next);
        prefetch(a.z, next);
        if (HAS_GRAD_Z) prefetch(a.grad_z, next);
      }
#pragma unroll
      for (int k = 0; k < kChunks; ++k) {
        for_lanes(Place(problem, row, segment, k), k,
                  [&](int, Acc normalised, Acc g) { means += {g, g * normalised}; });
        if (kChunks > 2) forget_unpacked(grad_output[k]), forget_unpacked(z[k]);
      }
    }
    means = row_sum(means, turn ^= 1);
    means = {kRms ? 0 : means.first * share, means.second * share};

    for (int segment = 0; segment < count_segments(problem); ++segment) {
      if (kLooped) load(segment);
#pragma unroll
      for (int k = 0; k < kChunks; ++k) {
        const Place place(problem, row, segment, k);
        const Chunk<Z> from_z = place.load<HAS_GRAD_Z>(a.grad_z);
        Acc gradient[kLanes];
        for_lanes(place, k, [&](int j, Acc normalised, Acc g) {
          gradient[j] = (g - means.first - normalised * means.second) * rstd;
          if (HAS_GRAD_Z) gradient[j] += Acc(from_z[j]);
          sums(kWeight, k, j) += Acc(grad_output[k][j]) * normalised;
          sums(kBias, k, j) += Acc(grad_output[k][j]);
        });
        place.store(a.grad_residual, Chunk<Residual>::of(gradient));
        apply_dropout(problem, seed, place, scale, gradient);
        place.store(a.grad_input, Chunk<Input>::of(gradient));
#pragma unroll
        for (int j = 0; j < kLanes; ++j) sums(kInputBias, k, j) += gradient[j];
      }
      if (kLooped) flush(a, segment, first < stride, sums);
    }
  }
  if (!kLooped) flush(a, 0, true, sums);
}
