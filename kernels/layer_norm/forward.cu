// z = residual + row_scale * dropout(input + input_bias); output = layer_norm(z).
#include "common/shifted_sums.cuh"
#include "layer_norm/row.cuh"

using Bias = BIAS_T;
using InputBias = INPUT_BIAS_T;

// z and the statistics are null if they are not wanted.
struct Arguments {
  Problem problem;
  const Input* input;
  const Residual* residual;
  const Weight* weight;
  const Bias* bias;
  const InputBias* input_bias;
  Output* output;
  Z* z;
  bool* mask;
  Acc* stats;  // [mean, rstd][row]
  double eps;
};

// A part of a row. All but the last are full.
struct Segment {
  int64 row;
  int index;
  bool is_full;

  DEVICE Place place(const Arguments& a, int chunk) const { return Place(a.problem, row, index, chunk, is_full); }
};

// Computes a segment of z, rounded to its type: backward must normalise the very same values.
template <bool kIsFirst>
DEVICE void compute_z(const Arguments& a, const Segment& segment, Chunk<Z> (&z)[kChunks]) {
  constexpr Cache kCache = kSegmented && kIsFirst ? Cache::kKeep : Cache::kStream;
  Chunk<Input> input[kChunks];
  Chunk<Residual> residual[kChunks];
#pragma unroll
  for (int k = 0; k < kChunks; ++k) {
    const Place place = segment.place(a, k);
    input[k] = place.load<true, kCache>(a.input);
    residual[k] = place.load<HAS_RESIDUAL, kCache>(a.residual);
  }
  const uint64 seed = kDropout ? *a.problem.seed : 0;
  const Acc scale = scale_of(a.problem, segment.row);
  __syncwarp();  // Keeps the loads together: the assembler would delay each until its use.
#pragma unroll
  for (int k = 0; k < kChunks; ++k) {
    const Place place = segment.place(a, k);
    const Chunk<InputBias> input_bias = place.load_parameter<HAS_INPUT_BIAS>(a.input_bias);
    Acc values[kLanes];
#pragma unroll
    for (int j = 0; j < kLanes; ++j) values[j] = HAS_INPUT_BIAS ? Acc(input[k][j]) + input_bias[j] : input[k][j];
    const unsigned kept = apply_dropout(a.problem, seed, place, scale, values);
#pragma unroll
    for (int j = 0; j < kLanes && HAS_RESIDUAL; ++j) values[j] += residual[k][j];
    z[k] = Chunk<Z>::of(values);
    if (!kIsFirst) continue;
    place.store(a.z, z[k]);
    if constexpr (RETURN_MASK) {
#pragma unroll
      for (int j = 0; j < kLanes; ++j)
        if (place.has(j)) a.mask[place.offset + column_of(0, j)] = kept >> j & 1;
    }
  }
}

// Calls visit(place, chunk) for the chunks of a segment that lie in the row.
template <class Visit>
DEVICE void for_chunks(const Arguments& a, const Segment& segment, Chunk<Z> (&z)[kChunks], Visit visit) {
#pragma unroll
  for (int k = 0; k < kChunks; ++k) {
    const Place place = segment.place(a, k);
    if (kWholeChunks > 2 && !place.is_edge) forget_unpacked(z[k]);
    if (place.has(0)) visit(place, z[k]);
  }
}

// Calls visit(value) for each of a segment's values.
template <class Visit>
DEVICE void for_values(const Arguments& a, const Segment& segment, Chunk<Z> (&z)[kChunks], Visit visit) {
  for_chunks(a, segment, z, [&](const Place& place, const Chunk<Z>& chunk) {
#pragma unroll
    for (int j = 0; j < kLanes; ++j)
      if (place.has(j)) visit(Acc(chunk[j]));
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    syncnorm_layer_norm_forward(const Arguments a) {
  // Last rows first: the kernel before left those in L2, and the one after starts with the first.
  const int64 row = int64(gridDim.x - 1 - blockIdx.x) * kBlockRows + threadIdx.x / kRowThreads;
  if (kBlockRows == 1) __builtin_assume(row < a.problem.rows);
  const Segment last = {row, kSegmented ? (body_of(a.problem) - 1) / kSegment : 0, false};
  const Acc share = a.problem.share;
  const auto mean_of = [&](Acc mine) { return kRms ? 0 : row_sum(mine, 0) * share; };
  Chunk<Z> z[kChunks];

  // The mean of the deviations is what rounding took from the mean: it makes constant rows exact.
  Acc centre = 0;
  Pair<Acc> sums = {};
  if constexpr (kSegmented) {
    ShiftedSums<Acc> mine;
    const auto add = [&](const Segment& segment) {
      compute_z<true>(a, segment, z);
      if (!kRms && segment.index == 0) mine.shift = z[0][0];
      for_values(a, segment, z, [&](Acc value) { mine.add(value); });
      if (!kRms) mine.recentre();
    };
#pragma unroll 1
    for (int index = 0; index < last.index; ++index) add({row, index, true});
    add(last);
    centre = mean_of(mine.shift * mine.count);
    sums = mine.around(centre);
  } else {
    compute_z<true>(a, last, z);
    for_values(a, last, z, [&](Acc value) { centre += value; });
    centre = mean_of(centre);
    for_values(a, last, z, [&](Acc value) { sums += {value - centre, (value - centre) * (value - centre)}; });
  }
  sums = row_sum(sums, 1);
  const Acc remainder = kRms ? 0 : sums.first * share;
  const Acc variance = sums.second * share - remainder * remainder;
  const Acc rstd = rsqrt((variance < 0 ? 0 : variance) + Acc(a.eps));

  if (a.stats && row < a.problem.rows && threadIdx.x % kRowThreads == 0) {
    a.stats[row] = centre + remainder;
    a.stats[a.problem.rows + row] = rstd;
  }

  const auto normalise = [&](const Place& place, const Chunk<Z>& chunk) {
    const Chunk<Weight> weight = place.load_parameter<HAS_WEIGHT>(a.weight);
    const Chunk<Bias> bias = place.load_parameter<HAS_BIAS>(a.bias);
    Acc output[kLanes];
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      const Acc normalised = fma(Acc(chunk[j]) - centre, rstd, -remainder * rstd);
      output[j] = normalised * gain(weight, j) + Acc(bias[j]);
    }
    place.store(a.output, Chunk<Output>::of(output));
  };
  // Backwards: the last segment is still in registers, and those before it are the likeliest in L2.
  for_chunks(a, last, z, normalise);
#pragma unroll 1
  for (int index = last.index - 1; index >= 0; --index) {
    const Segment segment = {row, index, true};
    if (a.z) {
#pragma unroll
      for (int k = 0; k < kChunks; ++k) z[k] = segment.place(a, k).load(a.z);
    } else {
      compute_z<false>(a, segment, z);
    }
    for_chunks(a, segment, z, normalise);
  }
}
