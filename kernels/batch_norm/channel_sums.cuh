// From each thread's sums to one pair per channel, in a fixed order. A block adds up in the
// accumulator's type, as most GPUs are slow in float64, and the grid in float64.
#pragma once
#include "common/reduce.cuh"
#include "batch_norm/walk.cuh"

using Sums = Pair<double>;

// Splits a block into groups of neighbouring lanes, a group for each of `channels` channels
// (or for as many as there are threads).
struct Groups {
  int lanes, count, index, lane;

  DEVICE explicit Groups(int channels) {
    // As many lanes as leave a group for each channel, and at most a warp.
    const int bits = min(max(__clz(channels - 1) - __clz(kThreads - 1), 0), 5);
    lanes = 1 << bits;
    count = kThreads >> bits;
    index = threadIdx.x >> bits;
    lane = threadIdx.x & (lanes - 1);
  }
};

// An entry for each slot of the block's threads, in shared memory. The block must pass a barrier
// between filling and reading it.
template <class Entry, class Walk>
struct Table {
  DEVICE explicit Table(const Entry (&mine)[Walk::kSlots]) {
#pragma unroll
    for (int j = 0; j < Walk::kSlots; ++j) (*this)[threadIdx.x * Walk::kSlots + j] = mine[j];
  }

  DEVICE Entry& operator[](int i) const {
    constexpr int kEntries = kThreads * Walk::kSlots;
    __shared__ Entry entries[kEntries + kEntries / 16];
    return entries[i + (i >> 4)];  // Spreads banks.
  }
};

// A group of lanes for each channel of the tile.
template <class Walk>
struct Tile {
  const Walk& walk;
  const Groups group;

  DEVICE explicit Tile(const Walk& walk) : walk(walk), group(walk.g.tile_channels) {}

  DEVICE int place() const { return group.index; }
  DEVICE int folded_channel() const { return blockIdx.x * walk.g.tile_channels + place(); }

  // True in one thread for each channel.
  DEVICE bool leads() const {
    return group.lane == 0 && place() < walk.g.tile_channels && folded_channel() < walk.g.folded_channels;
  }

  // The sum of term(index into a Table) over the group's channel, given to all its lanes.
  template <class Term>
  DEVICE auto sum(Term term) const {
    const int channels = walk.g.tile_channels, run = walk.run(), repeats = walk.repeats();
    decltype(term(0)) sum = {};
    if (place() < channels && run == 1) {
#pragma unroll 4
      for (int r = group.lane; r < repeats; r += group.lanes) sum += term(r * channels + place());
    } else if (place() < channels) {
      for (int i = group.lane; i < run; i += group.lanes)
#pragma unroll 4
        for (int r = 0; r < repeats; ++r) sum += term((r * channels + place()) * run + i);
    }
    return lane_sum(sum, group.lanes);
  }
};

// Memory through which the blocks that share a channel combine their sums.
struct Scratch {
  unsigned* counters;  // One per span of channels: zero before and after a launch.
  Sums* partials;      // [channel][term]
};

// Adds up the partial sums of the channels from `begin` to `end`.
template <class Emit>
DEVICE void sum_partials(const Sums* all, int terms, int begin, int end, Emit emit) {
  constexpr int kDepth = 18;  // One batch covers 64 channels shared by up to 72 blocks.
  const Groups group(end - begin);
  for (int first = begin; first < end; first += group.count) {
    const int channel = first + group.index;
    const double2* partials = reinterpret_cast<const double2*>(all) + int64(channel) * terms;
    Sums sums = strided_sum<kDepth>(group.lane, channel < end ? terms : 0, group.lanes, [&](int k) {
      const double2 partial = __ldcg(partials + k);  // From L2, where the other blocks wrote.
      return Sums{partial.x, partial.y};
    });
    sums = lane_sum(sums, group.lanes);
    if (group.lane == 0 && channel < end) emit(channel, sums);
  }
}

// Fills the all-reduce buffer's first and second sums from block_sums(), which the tile's leading
// threads call. Calls finish(channel, sums) once for each channel.
template <class Walk, class BlockSums, class Finish>
DEVICE void sum_over_grid(const Tile<Walk>& tile, const Scratch& scratch, double* buffer,
                          BlockSums block_sums, Finish finish) {
  const Geometry& g = tile.walk.g;
  const auto emit = [&](int channel, const Sums& sums) {
    buffer[channel] = sums.first;
    buffer[g.channels + channel] = sums.second;
    finish(channel, sums);
  };

  const int terms = divided(g.folded_channels, g.channels) * gridDim.y;
  if (tile.leads()) {
    const int copy = divided(tile.folded_channel(), g.channels);
    const int channel = tile.folded_channel() - copy * g.channels;
    const Sums sums = block_sums(channel);
    if (terms == 1) emit(channel, sums);
    else scratch.partials[int64(channel) * terms + copy * gridDim.y + blockIdx.y] = sums;
  }
  if (terms == 1) return;

  // The block that brings a span's last partial sums adds them all up. A tile lies in one span,
  // unless rows are folded.
  const int tile_start = blockIdx.x * g.tile_channels;
  int channel = modulo(tile_start, g.channels), left = min(g.tile_channels, g.folded_channels - tile_start);
  while (left > 0) {
    const int span = channel == int64(blockIdx.x) * g.span_channels ? blockIdx.x : channel / g.span_channels;
    const int begin = span * g.span_channels;
    const int end = begin + min(g.span_channels, g.channels - begin), mine = min(left, end - channel);
    if (completes(scratch.counters + span, mine, (end - begin) * terms))
      sum_partials(scratch.partials, terms, begin, end, emit);
    left -= mine;
    channel = end == g.channels ? 0 : end;
  }
}
