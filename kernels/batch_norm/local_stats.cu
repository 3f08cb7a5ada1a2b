// Batch norm, forward, before the all-reduce: this rank's sum, sum of squares and count.
#include "batch_norm/channel_sums.cuh"
#include "exchange/ticket.cuh"

struct Arguments {
  Geometry geometry;
  Ticket ticket;
  Scratch scratch;
  const T* input;
  double* sums;
  int64* num_batches_tracked;
};

// Sums of (x - shift) and its square. They keep their digits while the shift is near the mean.
struct ShiftedSums {
  Acc shift = 0, sum = 0, squares = 0;
  int count = 0;

  DEVICE void add(Acc x) {
    const Acc deviation = x - shift;
    sum += deviation;
    squares += deviation * deviation;
    ++count;
  }

  // Moves the shift to the mean so far, so that an outlier does no harm as the first shift.
  DEVICE void recentre() {
    const Acc next = shift + sum * Acc(__fdividef(1.f, float(max(count, 1))));
    const Acc move = next - shift, rest = sum - Acc(count) * move;
    squares -= move * (sum + rest);
    sum = rest;
    shift = next;
  }

  DEVICE Sums unshifted() const {
    const double centre = shift, around = sum, total = around + count * centre;
    return {total, squares + centre * (around + total)};
  }
};

template <class Walk>
DEVICE void local_stats(const Arguments& a) {
  a.ticket.write(kForward, a.geometry.channels);
  const Walk walk(a.geometry);
  ShiftedSums shifted[Walk::kSlots];

  traverse<1, Order::kForwards>(
      walk, all_aligned(a.input),
      [&](const Position& at) { return at.load<Cache::kKeep>(a.input); },
      [&] {
        if (a.num_batches_tracked && (blockIdx.x | blockIdx.y | threadIdx.x) == 0)
          atomicAdd(reinterpret_cast<uint64*>(a.num_batches_tracked), 1ull);
      },
      [&](const Position& at, const Elements& x) {
        if (shifted[0].count == 0) at.for_lanes([&](int j) { shifted[Walk::slot(j)].shift = x[j]; });
        at.for_lanes([&](int j) { shifted[Walk::slot(j)].add(x[j]); });
      },
      [&] {
#pragma unroll
        for (int s = 0; s < Walk::kSlots; ++s) shifted[s].recentre();
      });

  Sums mine[Walk::kSlots];
#pragma unroll
  for (int s = 0; s < Walk::kSlots; ++s) mine[s] = shifted[s].unshifted();
  sum_over_grid(a.geometry, sum_over_block(walk, mine), a.scratch, a.sums, [](int, const Sums&) {});
}

KERNEL_FOR_EACH_WALK(local_stats)
