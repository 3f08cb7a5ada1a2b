// z = residual + row_scale * dropout(input + input_bias); output = layer_norm(z).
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

// Computes a segment of z, rounded to its type: backward must normalise the very same values.
DEVICE void compute_z(const Arguments& a, int64 row, int segment, bool write, Chunk<Z> (&z)[kChunks]) {
  Chunk<Input> input[kChunks];
  Chunk<Residual> residual[kChunks];
#pragma unroll
  for (int k = 0; k < kChunks; ++k) {
    const Place place(a.problem, row, segment, k);
    input[k] = place.load(a.input);
    residual[k] = place.load<HAS_RESIDUAL>(a.residual);
  }
  const uint64 seed = kDropout ? *a.problem.seed : 0;
  const Acc scale = scale_of(a.problem, row);
  __syncwarp();  // Keeps the loads together: the assembler would delay each until its use.
#pragma unroll
  for (int k = 0; k < kChunks; ++k) {
    const Place place(a.problem, row, segment, k);
    const Chunk<InputBias> input_bias = place.load_parameter<HAS_INPUT_BIAS>(a.input_bias);
    Acc values[kLanes];
#pragma unroll
    for (int j = 0; j < kLanes; ++j) values[j] = HAS_INPUT_BIAS ? Acc(input[k][j]) + input_bias[j] : input[k][j];
    const unsigned kept = apply_dropout(a.problem, seed, place, scale, values);
#pragma unroll
    for (int j = 0; j < kLanes && HAS_RESIDUAL; ++j) values[j] += residual[k][j];
    z[k] = Chunk<Z>::of(values);
    if (!write) continue;
    place.store(a.z, z[k]);
    if constexpr (RETURN_MASK) {
#pragma unroll
      for (int j = 0; j < kLanes; ++j)
        if (place.has(j)) a.mask[place.offset + j] = kept >> j & 1;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    syncnorm_layer_norm_forward(const Arguments a) {
  // Last rows first: the kernel before left those in L2, and the one after starts with the first.
  const int64 row = int64(gridDim.x - 1 - blockIdx.x) * kBlockRows + threadIdx.x / kRowThreads;
  const Acc share = a.problem.share;
  Chunk<Z> z[kChunks];

  const auto pass = [&](bool is_first, auto visit) {
    for (int segment = 0; segment < count_segments(a.problem); ++segment) {
      if (is_first || kLooped) compute_z(a, row, segment, is_first, z);
#pragma unroll
      for (int k = 0; k < kChunks; ++k) {
        const Place place(a.problem, row, segment, k);
        if (place.lanes) visit(place, z[k]);
      }
    }
  };

  Acc centre = 0;
  if constexpr (!kRms) {
    pass(true, [&](const Place&, const Chunk<Z>& chunk) {
#pragma unroll
      for (int j = 0; j < kLanes; ++j) centre += Acc(chunk[j]);
    });
    centre = row_sum({centre, 0}, 0).first * share;
  }

  // The mean of the deviations is what rounding took from the mean: it makes constant rows exact.
  Pair<Acc> sums = {};
  pass(kRms, [&](const Place& place, const Chunk<Z>& chunk) {
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      const Acc deviation = Acc(chunk[j]) - centre;
      if (place.has(j)) sums += {deviation, deviation * deviation};
    }
  });
  sums = row_sum(sums, 1);
  const Acc remainder = kRms ? 0 : sums.first * share;
  const Acc variance = sums.second * share - remainder * remainder;
  const Acc rstd = rsqrt((variance < 0 ? 0 : variance) + Acc(a.eps));

  if (a.stats && row < a.problem.rows && threadIdx.x % kRowThreads == 0) {
    a.stats[row] = centre + remainder;
    a.stats[a.problem.rows + row] = rstd;
  }

  pass(false, [&](const Place& place, const Chunk<Z>& chunk) {
    const Chunk<Weight> weight = place.load_parameter<HAS_WEIGHT>(a.weight);
    const Chunk<Bias> bias = place.load_parameter<HAS_BIAS>(a.bias);
    Acc output[kLanes];
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      const Acc normalised = fma(Acc(chunk[j]) - centre, rstd, -remainder * rstd);
      output[j] = normalised * gain(weight, j) + Acc(bias[j]);
    }
    place.store(a.output, Chunk<Output>::of(output));
  });
}
