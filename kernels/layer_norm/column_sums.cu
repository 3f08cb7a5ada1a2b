// The layer norm's parameter gradients: the sums of the backward blocks' partials.
#include "common/reduce.cuh"

using Acc = ACCUMULATOR_T;

// A gradient that is not needed is null. blockIdx.y picks one of the three.
struct Arguments {
  const Acc* partials;  // [parameter][block][column]
  WEIGHT_T* grad_weight;
  BIAS_T* grad_bias;
  INPUT_BIAS_T* grad_input_bias;
  int blocks;
  int width;
};

constexpr int kWarps = THREADS / kWarp;
constexpr int kDepth = 18;  // Loads in flight per thread: one batch covers a whole GPU's blocks.

template <class T>
DEVICE void sum_columns(const Arguments& a, T* gradient, Acc (&by_warp)[kWarps][kWarp]) {
  if (!gradient) return;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int column = blockIdx.x * kWarp + lane;
  const Acc* partials = a.partials + int64(blockIdx.y) * a.blocks * a.width + column;
  by_warp[warp][lane] = strided_sum<kDepth>(warp, column < a.width ? a.blocks : 0, kWarps,
                                            [&](int block) { return partials[int64(block) * a.width]; });
  __syncthreads();
  if (warp == 0 && column < a.width)
    gradient[column] = T(strided_sum<kWarps>(0, kWarps, 1, [&](int w) { return by_warp[w][lane]; }));
}

extern "C" __global__ void __launch_bounds__(THREADS) syncnorm_layer_norm_column_sums(const Arguments a) {
  __shared__ Acc by_warp[kWarps][kWarp];
  if (blockIdx.y == 0) sum_columns(a, a.grad_weight, by_warp);
  else if (blockIdx.y == 1) sum_columns(a, a.grad_bias, by_warp);
  else sum_columns(a, a.grad_input_bias, by_warp);
}
