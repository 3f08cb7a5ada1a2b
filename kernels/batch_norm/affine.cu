// Batch norm, forward, after the all-reduce: activation(norm(input) + residual), and the
// running statistics. The residual may come after the activation, and so may a pool in its place.
#include "batch_norm/channel.cuh"
#include "batch_norm/entries.cuh"
#include "batch_norm/pool.cuh"
#include "common/launch.cuh"
#include "exchange/ticket.cuh"

using RunningMean = RUNNING_MEAN_T;
using RunningVar = RUNNING_VAR_T;

constexpr bool kAddsFirst = kResidual && !ADDS_LAST, kAddsLast = kResidual && ADDS_LAST;

struct Arguments {
  Geometry geometry;
  Ticket ticket;
  Norm norm;
  const T* input;
  const T* residual;
  const Byte* mask;
  T* output;
  unsigned char* open_bits;  // Where the activation was open, if backward cannot recompute that.
  Pool pool;
  RunningMean* running_mean;
  RunningVar* running_var;
  int64* num_batches_tracked;  // local_stats has counted this batch.
  int* lost_channel;           // In host memory: 1 + a channel whose weight is lost in rounding.
  Alarm alarm;
  double momentum;  // Negative for a cumulative average.
  int64 skip_nonfinite;
};

struct Running {
  RunningMean mean;
  RunningVar variance;
  int64 batches;
};

DEVICE double unbiased_variance(const Channel& batch) {
  return batch.variance * batch.count / fmax(batch.count - 1, 1.0);
}

// A cumulative average takes a batch in all channels or in none, as they share its count.
DEVICE bool is_batch_skipped(const Arguments& a) {
  if (!(kTraining && a.momentum < 0 && a.skip_nonfinite && a.running_mean)) return false;
  bool is_finite = true;
#pragma unroll 1
  for (int c = threadIdx.x; c < a.geometry.channels; c += kThreads) {
    const Channel batch(a.norm, a.geometry.channels, c);
    is_finite &= isfinite(Acc(RunningMean(Acc(batch.mean)))) && isfinite(Acc(RunningVar(Acc(unbiased_variance(batch)))));
  }
  return !__syncthreads_and(is_finite);
}

DEVICE void update_running_stats(const Arguments& a, int c, const Running& old, const Channel& batch) {
  const double share = a.momentum < 0 ? 1.0 / old.batches : a.momentum;
  const RunningMean mean = RunningMean(Acc((1 - share) * Acc(old.mean) + share * batch.mean));
  const RunningVar var = RunningVar(Acc((1 - share) * Acc(old.variance) + share * unbiased_variance(batch)));
  if (a.skip_nonfinite && !(isfinite(Acc(mean)) && isfinite(Acc(var)))) return;
  if (batch.count > 0) a.running_mean[c] = mean;
  if (batch.count > 1) a.running_var[c] = var;
}

// A batch counts if the ranks were at one layer, and nothing has left it out.
DEVICE bool batch_counts(const Arguments& a, int c, double last_total, bool is_left_out) {
  const bool agrees = a.ticket.agrees_in_forward(last_total);
  if (agrees && !is_left_out) return true;
  if (c == 0 && !agrees) a.alarm.raise(a.ticket.identity);
  if (c == 0 && a.num_batches_tracked) --*a.num_batches_tracked;
  return false;
}

DEVICE Affine prepare_channel(const Arguments& a, int c, bool is_owner, bool is_skipped) {
  const int channels = a.geometry.channels;
  Running running = {};
  if (is_owner || !kTraining)
    running = {read_now(a.running_mean, c), read_now(a.running_var, c), read_now(a.num_batches_tracked, 0)};
  const bool is_checked = kTraining && is_owner && a.ticket.modulus();
  const double last_total = is_checked ? read_now(a.norm.statistics, 2 * int64(channels)) : 0;
  const bool is_halted = is_checked && read_now(a.alarm.halted, 0);
  const Channel channel = kTraining ? Channel(a.norm, channels, c)
                                    : Channel(a.norm, channels, c, Acc(running.mean), Acc(running.variance));
  if (is_owner) {
    if (kTraining && batch_counts(a, c, last_total, is_halted || is_skipped) && a.running_mean)
      update_running_stats(a, c, running, channel);
    if (!kTraining && a.norm.statistics) {
      a.norm.statistics[c] = channel.mean;
      a.norm.statistics[channels + c] = channel.variance;
    }
    if (kInplace && a.lost_channel && channel.is_within_rounding(1)) *a.lost_channel = 1 + c;
  }
  return channel.affine();
}

template <class Mask>
struct Loaded {
  Elements input, residual;
  typename Mask::Fetched mask;
};

template <class Walk, class Mask>
DEVICE void affine(const Arguments& a) {
  const Walk walk(a.geometry);
  const Mask mask{walk, a.mask};
  const Acc negative_slope = a.norm.negative_slope;
  Affine affines[Walk::kSlots];
  follow_previous_kernel();
  a.ticket.write(kClosed);

  const bool aligned = all_aligned(a.input, a.residual, a.output);
  const auto prepare = [&] {
    const bool is_skipped = is_batch_skipped(a);
    share_by_channel(walk, affines,
                     [&](int c, int, bool is_owner) { return prepare_channel(a, c, is_owner, is_skipped); });
  };

  if constexpr (kPools && Walk::kSlots == kLanes) {
    traverse<Window::kTensors, Order::kForwards>(
        walk, aligned, [&](const Position& at) { return Window(walk, at, a.pool, a.input); }, prepare,
        [&](const Position& at, const Window& window) {
          Acc output[kLanes];
          const Choices choices = window.choose(output, [&](Acc x, int j) { return affines[j](x); });
          at.store(a.output, output);
          if (a.pool.choices) a.pool.choices_at(at) = choices;
        },
        [] {});
    return;
  }

  traverse<kResidual ? 2 : 1, Order::kForwards>(
      walk, aligned,
      [&](const Position& at) {
        Loaded<Mask> loaded = {at.load<Cache::kKeep>(a.input)};
        if (kResidual) loaded.residual = at.load<Cache::kStream>(a.residual);
        loaded.mask = mask.load(at);
        return loaded;
      },
      prepare,
      [&](const Position& at, const Loaded<Mask>& loaded) {
        Acc output[kLanes];
        unsigned open = 0;
#pragma unroll
        for (int j = 0; j < kLanes; ++j) {
          Acc value = affines[Walk::slot(j)](loaded.input[j]);
          if (kAddsFirst) value += Acc(loaded.residual[j]);
          open |= is_open(value) << j;
          output[j] = activate(value, negative_slope);
          if (kAddsLast) output[j] += Acc(loaded.residual[j]);
        }
        keep_valid(mask.valid(loaded.mask), output);
        at.store(a.output, output);
        if (kAddsFirst && kPiecewise && a.open_bits && at.lanes) a.open_bits[at.bits_index] = open;
      },
      [] {});
}

KERNEL_FOR_EACH_WALK(affine)
