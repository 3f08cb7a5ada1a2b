// Batch norm, forward, before the all-reduce: this rank's sum, sum of squares and count.
#include "batch_norm/channel_sums.cuh"
#include "batch_norm/mask.cuh"
#include "exchange/ticket.cuh"

struct Arguments {
  Geometry geometry;
  Ticket ticket;
  Scratch scratch;
  const T* input;
  const Byte* mask;
  const double* rough;  // In the second round of float64, the totals of the first.
  double* sums;
  int64* num_batches_tracked;
  uint64* tally;  // For count_valid.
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

  // The sum of x, and that of (x - centre)².
  DEVICE Sums unshifted(double centre) const {
    const double around = sum, offset = shift - centre;
    return {around + count * double(shift), squares + offset * (around + (around + count * offset))};
  }
};

template <class Walk>
struct Loaded {
  Elements input;
  typename Mask<Walk>::Fetched mask;
};

template <class Walk>
DEVICE void local_stats(const Arguments& a) {
  a.ticket.write(kForward, a.geometry.channels);
  const Geometry& g = a.geometry;
  const Walk walk(g);
  const Mask<Walk> mask{walk, a.mask};
  ShiftedSums shifted[Walk::kSlots];

  traverse<1, Order::kForwards>(
      walk, all_aligned(a.input),
      [&](const Position& at) { return Loaded<Walk>{at.load<Cache::kKeep>(a.input), mask.load(at)}; },
      [&] {
        if (a.num_batches_tracked && (blockIdx.x | blockIdx.y | threadIdx.x) == 0)
          atomicAdd(reinterpret_cast<uint64*>(a.num_batches_tracked), 1ull);
        if (kMasked) count_valid(a.mask, g.total / g.channels, a.tally, a.sums + 2 * int64(g.channels));
      },
      [&](const Position& at, const Loaded<Walk>& loaded) {
        const Elements& x = loaded.input;
        const unsigned valid = mask.valid(loaded.mask);
        // Under a mask, each slot may start at another vector.
        if (!kMasked && shifted[0].count == 0)
          at.for_lanes(valid, [&](int j) { shifted[Walk::slot(j)].shift = x[j]; });
        at.for_lanes(valid, [&](int j) {
          ShiftedSums& sums = shifted[Walk::slot(j)];
          if (kMasked && sums.count == 0) sums.shift = x[j];
          sums.add(x[j]);
        });
      },
      [&] {
#pragma unroll
        for (int s = 0; s < Walk::kSlots; ++s) shifted[s].recentre();
      });

  double centres[Walk::kSlots] = {};
  if (kCentred && a.rough) {
    const double count = fmax(a.rough[2 * int64(g.channels)], 1.0);
    share_by_channel(walk, centres, [&](int c, int, bool) { return a.rough[c] / count; });
  }
  Sums mine[Walk::kSlots];
#pragma unroll
  for (int s = 0; s < Walk::kSlots; ++s) mine[s] = shifted[s].unshifted(centres[s]);
  sum_over_grid(g, sum_over_block(walk, mine), a.scratch, a.sums, [&](int c, const Sums&) {
    if (!kMasked && c == 0) write_count(g, a.sums);
  });
}

KERNEL_FOR_EACH_WALK(local_stats)
