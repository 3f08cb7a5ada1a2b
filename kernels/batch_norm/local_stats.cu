// Batch norm, forward, before the all-reduce: this rank's sum, sum of squares and count.
#include "batch_norm/channel_sums.cuh"
#include "batch_norm/entries.cuh"
#include "common/launch.cuh"
#include "common/shifted_sums.cuh"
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
  int64 is_followed;
};

// The sums of the tile's channel, around the mean of its threads' shifts.
template <class Walk>
DEVICE ShiftedSums<Acc> sum_over_block(const Tile<Walk>& tile, const ShiftedSums<Acc> (&mine)[Walk::kSlots]) {
  using Counted = Pair<Acc, int>;
  Counted my_shifts[Walk::kSlots];
  Pair<Acc> my_sums[Walk::kSlots];
#pragma unroll
  for (int s = 0; s < Walk::kSlots; ++s)
    my_shifts[s] = {mine[s].shift, mine[s].count}, my_sums[s] = {mine[s].sum, mine[s].squares};
  const Table<Counted, Walk> shifts(my_shifts);
  const Table<Pair<Acc>, Walk> sums(my_sums);
  __syncthreads();

  const Counted total = tile.sum([&](int i) {
    const auto [shift, count] = shifts[i];
    return Counted{shift * count, count};
  });
  const Acc centre = total.first / max(total.second, 1);
  const Pair<Acc> moved = tile.sum([&](int i) {
    const auto [shift, count] = shifts[i];
    const auto [sum, squares] = sums[i];
    return ShiftedSums<Acc>{shift, sum, squares, count}.around(centre);
  });
  return {centre, moved.first, moved.second, total.second};
}

template <class Mask>
struct Loaded {
  Elements input;
  typename Mask::Fetched mask;
};

template <class Walk, class Mask>
DEVICE void local_stats(const Arguments& a) {
  const Geometry& g = a.geometry;
  const Walk walk(g);
  const Mask mask{walk, a.mask};
  ShiftedSums<Acc> shifted[Walk::kSlots];
  const auto write_count = [&](double count) { a.sums[2 * int64(g.channels)] = count + a.ticket.forward_mark(); };
  follow_previous_kernel(a.is_followed);
  a.ticket.write(kForward, a.geometry.channels);

  traverse<1, Order::kBackwards, /*kIsLight=*/true>(
      walk, all_aligned(a.input),
      [&](const Position& at) { return Loaded<Mask>{at.load<Cache::kKeep>(a.input), mask.load(at)}; },
      [&] {
        if ((blockIdx.x | blockIdx.y | threadIdx.x) == 0) {
          if (a.num_batches_tracked) atomicAdd(reinterpret_cast<uint64*>(a.num_batches_tracked), 1ull);
          if (!kMasked) write_count(double(g.total) / g.channels);
        }
        if (kMasked) count_valid(a.mask, g.total / g.channels, a.tally, write_count);
      },
      [&](const Position& at, const Loaded<Mask>& loaded) {
        const Elements& x = loaded.input;
        const unsigned valid = mask.valid(loaded.mask);
        // Under a mask, each slot may start at another vector.
        if (!kMasked && shifted[0].count == 0)
          at.for_lanes(valid, [&](int j) { shifted[Walk::slot(j)].shift = x[j]; });
        at.for_lanes(valid, [&](int j) {
          ShiftedSums<Acc>& sums = shifted[Walk::slot(j)];
          if (kMasked && sums.count == 0) sums.shift = x[j];
          sums.add(x[j]);
        });
      },
      [&] {
#pragma unroll
        for (int s = 0; s < Walk::kSlots; ++s) shifted[s].recentre();
      });

  const Tile<Walk> tile(walk);
  const ShiftedSums<Acc> block = sum_over_block(tile, shifted);
  sum_over_grid(
      tile, a.scratch, a.sums,
      [&](int c) {
        Sums sums = block.around(0.0);
        if (kCentred && a.rough)
          sums.second = block.around(a.rough[c] / fmax(floor(a.rough[2 * int64(g.channels)]), 1.0)).second;
        return sums;
      },
      [](int, const Sums&) {});
}

KERNEL_FOR_EACH_WALK(local_stats)
