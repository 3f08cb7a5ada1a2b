// Batch norm, backward, before the all-reduce. With g the gradient at the activation's input:
// this rank's sums of g and g * normalised, which are also its bias and weight gradients.
#include "batch_norm/channel.cuh"
#include "batch_norm/channel_sums.cuh"
#include "batch_norm/entries.cuh"
#include "batch_norm/incoming.cuh"
#include "common/launch.cuh"
#include "exchange/ticket.cuh"

struct Arguments {
  Geometry geometry;
  Ticket ticket;
  Scratch scratch;
  Norm norm;
  Gradients gradients;
  const T* saved;  // The input, or in place the output.
  const T* residual;
  const unsigned char* open_bits;
  const Byte* mask;
  double* sums;
  Weight* grad_weight;
  Bias* grad_bias;
  T* grad_residual;  // For backward_data: g itself, or without a residual the sum of a fork.
  int64 is_followed;
};

constexpr bool kReadsResidual = kResidual && kHasActivation && !kPiecewise;

// Only the inputs that a pool has chosen have a gradient, so the walk covers its output. In eval it
// cannot, as any input that is not finite must make the weight's gradient NaN, as in torch.
#if POOL_SIZE && TRAINING
using Gradient = Branches;
using Saved = Chosen;
constexpr int kTensors = Window::kTensors;

DEVICE Chosen load_saved(const Columns& walk, const Position& at, const Arguments& a) {
  return {Window(walk, at, a.gradients.pool, a.saved), a.gradients.pool.choices_at(at)};
}
#else
using Gradient = Incoming;
using Saved = Elements;
constexpr int kTensors = Incoming::kTensors + 1 + kReadsResidual;

template <class Walk>
DEVICE Elements load_saved(const Walk&, const Position& at, const Arguments& a) {
  return at.load<Cache::kKeep>(a.saved);
}
#endif

template <class Mask>
struct Loaded {
  Gradient incoming;
  Saved saved;
  Elements residual;
  unsigned open_bits;
  typename Mask::Fetched mask;
};

template <class Walk, class Mask>
DEVICE void backward_stats(const Arguments& a) {
  __shared__ Normaliser normalisers[kMaxTileChannels];
  const Gradients& from = a.gradients;
  const Walk walk(a.geometry);
  const Mask mask{walk, a.mask};
  const Acc negative_slope = a.norm.negative_slope, inverse_slope = 1 / negative_slope;
  Affine affines[Walk::kSlots];
  Pair<Acc> sums[Walk::kSlots] = {};
  follow_previous_kernel(a.is_followed);
  a.ticket.write(kBackward, a.geometry.channels);

  traverse<kTensors, Order::kForwards>(
      walk, all_aligned(from.grad_output, from.grad_twin, a.saved, a.residual, a.grad_residual),
      [&](const Position& at) {
        constexpr Cache kGradient = kResidual || kForked ? Cache::kStream : Cache::kKeep;
        Loaded<Mask> loaded = {Gradient::load<kGradient>(walk, at, from), load_saved(walk, at, a)};
        if (kResidual && kPiecewise && at.lanes) loaded.open_bits = a.open_bits[at.bits_index];
        if (kReadsResidual) loaded.residual = at.load<Cache::kStream>(a.residual);
        loaded.mask = mask.load(at);
        return loaded;
      },
      [&] {
        if ((blockIdx.x | blockIdx.y | threadIdx.x) == 0)
          a.sums[2 * int64(a.geometry.channels)] = a.ticket.backward_mark();
        share_by_channel(walk, affines, [&](int c, int place, bool) {
          const Channel channel(a.norm, a.geometry.channels, c);
          normalisers[place] = channel.normaliser();
          return channel.backward_affine();
        });
      },
      [&](const Position& at, const Loaded<Mask>& loaded) {
        const Elements grad_output = loaded.incoming.gradient();
        Acc gradient[kLanes], deviation[kLanes], sum[kLanes];
#pragma unroll
        for (int j = 0; j < kLanes; ++j) {
          Restored restored(loaded.saved[j], affines[Walk::slot(j)], inverse_slope);
          if (kReadsResidual) restored.activation_input += Acc(loaded.residual[j]);
          deviation[j] = restored.deviation, sum[j] = grad_output[j];
          gradient[j] =
              kResidual && kPiecewise
                  ? let_through(grad_output[j], loaded.open_bits >> j & 1, negative_slope)
                  : activate_backward(grad_output[j], restored.activation_input, negative_slope);
        }
        const unsigned valid = mask.valid(loaded.mask);
        at.for_lanes(valid, [&](int j) { sums[Walk::slot(j)] += {gradient[j], gradient[j] * deviation[j]}; });
        keep_valid(valid, gradient);
        if (kResidual || kForked) at.store(a.grad_residual, kResidual ? gradient : sum);
      },
      [] {});

  const Tile<Walk> tile(walk);
  const Table<Pair<Acc>, Walk> table(sums);
  __syncthreads();
  const Pair<Acc> block = tile.sum([&](int i) { return table[i]; });
  sum_over_grid(
      tile, a.scratch, a.sums,
      [&](int) {
        const Normaliser n = normalisers[tile.place()];
        return Sums{block.first, (block.second - n.remainder * block.first) * n.unit};
      },
      [&](int c, const Sums& total) {
        if (a.grad_bias) a.grad_bias[c] = Bias(Acc(total.first));
        if (a.grad_weight) a.grad_weight[c] = Weight(Acc(total.second));
      });
}

KERNEL_FOR_EACH_WALK(backward_stats)
