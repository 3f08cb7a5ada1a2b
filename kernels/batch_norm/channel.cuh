// What the kernels after local_stats know of a channel. Forward and backward share this code,
// with every fused multiply-add spelled out, so that both see the same activation input.
#pragma once
#include "batch_norm/activation.cuh"

using Weight = WEIGHT_T;
using Bias = BIAS_T;

constexpr bool kTraining = TRAINING;
constexpr bool kResidual = RESIDUAL;
constexpr bool kInplace = INPLACE;

struct Norm {
  double* statistics;  // Training: the all-reduced sums. Eval: the running mean and variance as used.
  const Weight* weight;
  const Bias* bias;
  double eps;
  double negative_slope;
};

// The whole block waits for a channel's values, so they must travel together. The compiler keeps
// these loads where they are written; plain ones it would put off, one after another.
template <class Stored>
DEVICE Stored read_now(const Stored* values, int64 index, float otherwise = 0) {
  return values ? __ldcg(values + index) : Stored(otherwise);
}

// (x - centre) * scale + offset. The centre is the rounded mean, and the offset makes up for
// that rounding; folding the whole mean into the offset would cancel badly.
struct Affine {
  Acc centre, scale, offset;

  DEVICE Acc operator()(Acc x) const { return fma(x - centre, scale, offset); }
};

// The normalised value is (deviation - remainder) * unit, for the deviation of `Restored`.
struct Normaliser {
  double remainder, unit;
};

struct Channel {
  double weight, bias, count, mean, variance, inv_std;

  // From two entries of `statistics`: the sum and sum of squares, or in eval the mean and variance.
  DEVICE Channel(const Norm& norm, int channels, int c, double first, double second)
      : weight(Acc(read_now(norm.weight, c, 1))),
        bias(Acc(read_now(norm.bias, c))),
        count(kTraining ? floor(__ldcg(norm.statistics + 2 * int64(channels))) : 1),  // Less the marks.
        mean(kTraining ? first / fmax(count, 1.0) : first),
        variance(kTraining ? second / fmax(count, 1.0) : second) {
    if (kTraining && !kCentred) variance = fma(-mean, mean, variance);
    if (kTraining && variance < 0) variance = 0;
    inv_std = rsqrt(variance + norm.eps);
  }

  DEVICE Channel(const Norm& norm, int channels, int c)
      : Channel(norm, channels, c, __ldcg(norm.statistics + c), __ldcg(norm.statistics + channels + c)) {}

  DEVICE Affine affine() const {
    const Acc centre = mean;
    const double scale = weight * inv_std;
    return {centre, Acc(scale), Acc(fma(centre - mean, scale, bias))};
  }

  // Whether the weight moves the output by at most this many steps of T.
  DEVICE bool is_within_rounding(double steps) const {
    return fabs(weight) <= fmax(steps * INPUT_EPSILON * fabs(bias), INPUT_TINY);
  }

  // In place, backward has the output where it would have the input: it deviates from the bias.
  DEVICE Affine backward_affine() const {
    return kInplace ? Affine{Acc(bias), Acc(weight * inv_std), 0} : affine();
  }

  DEVICE Normaliser normaliser() const {
    // Below a quarter of a step, a rebuilt value would be further off than zero is.
    if (kInplace) return {0, is_within_rounding(0.25) ? 0 : 1 / weight};
    return {mean - Acc(mean), inv_std};
  }
};

// What backward makes of one saved element.
struct Restored {
  Acc deviation, activation_input;

  DEVICE Restored(Acc saved, const Affine& affine, Acc inverse_slope) {
    if (kInplace && Activation::kLeaks && !is_open(saved)) saved *= inverse_slope;
    deviation = saved - affine.centre;
    activation_input = kInplace ? saved : affine(saved);
  }
};
