// Batch norm, backward, after the all-reduce. With g the gradient at the activation's input:
// grad_input = weight * inv_std * (g - mean(g) - normalised * mean(g * normalised)).
#include "batch_norm/channel.cuh"
#include "batch_norm/entries.cuh"
#include "batch_norm/incoming.cuh"
#include "common/launch.cuh"
#include "exchange/ticket.cuh"

struct Arguments {
  Geometry geometry;
  Ticket ticket;
  Norm norm;
  Gradients gradients;
  const T* saved;  // The input, or in place the output.
  const Byte* mask;
  const double* sums;
  T* grad_input;
  Alarm alarm;
};

struct Coefficients {
  Affine affine;
  Acc constant, per_deviation;  // What the two means take off g.
};

DEVICE Coefficients prepare_channel(const Arguments& a, int c, bool is_owner) {
  const int channels = a.geometry.channels;
  const double sum = read_now(a.sums, c), product_sum = read_now(a.sums, channels + c);
  const double marks = kTraining ? read_now(a.sums, 2 * int64(channels)) : 0;
  const Channel channel(a.norm, channels, c);
  if (!kTraining) return {channel.backward_affine(), 0, 0};
  if (is_owner && c == 0 && !a.ticket.agrees_in_backward(marks)) a.alarm.raise(a.ticket.identity);
  const Normaliser n = channel.normaliser();
  const double share = 1 / channel.count;
  const double per_deviation = product_sum * share * n.unit;
  return {channel.backward_affine(), Acc(sum * share - n.remainder * per_deviation),
          Acc(per_deviation)};
}

template <class Mask>
struct Loaded {
  Incoming incoming;
  Elements saved;
  typename Mask::Fetched mask;
};

template <class Walk, class Mask>
DEVICE void backward_data(const Arguments& a) {
  const Walk walk(a.geometry);
  const Mask mask{walk, a.mask};
  const Acc negative_slope = a.norm.negative_slope, inverse_slope = 1 / negative_slope;
  Coefficients coefficients[Walk::kSlots];
  follow_previous_kernel();
  a.ticket.write(kClosed);

  traverse<Incoming::kTensors + 1, Order::kBackwards>(
      walk, all_aligned(a.gradients.grad_output, a.saved, a.grad_input),
      [&](const Position& at) {
        Loaded<Mask> loaded = {Incoming::load<Cache::kStream>(walk, at, a.gradients)};
        // Not needed again either, but streaming both is 1% slower.
        if (kTraining || kHasActivation) loaded.saved = at.load<Cache::kKeep>(a.saved);
        loaded.mask = mask.load(at);
        return loaded;
      },
      [&] {
        share_by_channel(walk, coefficients,
                         [&](int c, int, bool is_owner) { return prepare_channel(a, c, is_owner); });
      },
      [&](const Position& at, const Loaded<Mask>& loaded) {
        const Elements grad_output = loaded.incoming.gradient();
        Acc grad_input[kLanes];
#pragma unroll
        for (int j = 0; j < kLanes; ++j) {
          const Coefficients& c = coefficients[Walk::slot(j)];
          const Restored restored(loaded.saved[j], c.affine, inverse_slope);
          Acc g = activate_backward(grad_output[j], restored.activation_input, negative_slope);
          if (kTraining) g = (g - c.constant) - restored.deviation * c.per_deviation;
          grad_input[j] = g * c.affine.scale;
        }
        keep_valid(mask.valid(loaded.mask), grad_input);
        at.store(a.grad_input, grad_input);
      },
      [] {});
}

KERNEL_FOR_EACH_WALK(backward_data)
