// From each thread's sums to one pair per channel, in float64 and in a fixed order.
#pragma once
#include "common/reduce.cuh"
#include "batch_norm/walk.cuh"

using Sums = Pair<double>;

// Splits a block into groups of neighbouring lanes, a group for each of `channels` channels
// (or for as many as there are threads).
struct Groups {
  int lanes, count, index, lane;

  DEVICE explicit Groups(int channels) {
    int bits = 5;
    while (bits > 0 && (kThreads >> bits) < channels) --bits;
    lanes = 1 << bits;
    count = kThreads >> bits;
    index = threadIdx.x >> bits;
    lane = threadIdx.x & (lanes - 1);
  }
};

// The block's sum for one channel of its tile; `place` is -1 in threads that hold none.
struct BlockSums {
  Sums sums;
  int place;
};

template <class Walk>
DEVICE BlockSums sum_over_block(const Walk& walk, const Sums (&mine)[Walk::kSlots]) {
  constexpr int kEntries = kThreads * Walk::kSlots;
  __shared__ double entries[kEntries + kEntries / 16];
  const auto entry = [&](int i) -> double& { return entries[i + (i >> 4)]; };  // Spreads banks.

  const int channels = walk.g.tile_channels, run = walk.run(), repeats = walk.repeats();
  const Groups group(channels);
  const auto sum_entries = [&] {
    double sum = 0;
    if (group.index < channels && run == 1) {
#pragma unroll 4
      for (int r = group.lane; r < repeats; r += group.lanes) sum += entry(r * channels + group.index);
    } else if (group.index < channels) {
      for (int i = group.lane; i < run; i += group.lanes)
#pragma unroll 4
        for (int r = 0; r < repeats; ++r) sum += entry((r * channels + group.index) * run + i);
    }
    return sum;
  };

  // The two quantities take turns: together they would not fit static shared memory.
  Sums sums;
#pragma unroll
  for (int j = 0; j < Walk::kSlots; ++j) entry(threadIdx.x * Walk::kSlots + j) = mine[j].first;
  __syncthreads();
  sums.first = sum_entries();
  __syncthreads();
#pragma unroll
  for (int j = 0; j < Walk::kSlots; ++j) entry(threadIdx.x * Walk::kSlots + j) = mine[j].second;
  __syncthreads();
  sums.second = sum_entries();

  const bool holds = group.lane == 0 && group.index < channels &&
                     blockIdx.x * channels + group.index < walk.g.folded_channels;
  return {lane_sum(sums, group.lanes), holds ? group.index : -1};
}

// The buffer's last entry, without a mask.
DEVICE void write_count(const Geometry& g, double* buffer) {
  buffer[2 * int64(g.channels)] = double(g.total) / g.channels;
}

// Memory through which the blocks that share a channel combine their sums.
struct Scratch {
  unsigned* counters;  // One per tile: zero before and after a launch.
  Sums* partials;      // [channel][term]
};

// Fills the all-reduce buffer's first and second sums, and calls finish(channel, sums) once for
// each channel.
template <class Finish>
DEVICE void sum_over_grid(const Geometry& g, const BlockSums& block, const Scratch& scratch,
                          double* buffer, Finish finish) {
  const auto emit = [&](int channel, const Sums& sums) {
    buffer[channel] = sums.first;
    buffer[g.channels + channel] = sums.second;
    finish(channel, sums);
  };

  const int tile_start = blockIdx.x * g.tile_channels, folded = tile_start + block.place;
  const int copies = g.folded_channels / g.channels, terms = copies * gridDim.y;
  if (terms == 1) {
    if (block.place >= 0) emit(folded, block.sums);
    return;
  }
  if (block.place >= 0) {
    const int copy = folded / g.channels, channel = folded - copy * g.channels;
    scratch.partials[int64(channel) * terms + copy * gridDim.y + blockIdx.y] = block.sums;
  }

  // Where rows are folded, a channel shows up in several tiles, and one block finishes them all.
  const bool by_tile = copies == 1;
  if (!arrives_last(scratch.counters + (by_tile ? blockIdx.x : 0),
                    by_tile ? gridDim.y : gridDim.x * gridDim.y))
    return;
  const int begin = by_tile ? tile_start : 0;
  const int end = by_tile ? min(tile_start + g.tile_channels, g.channels) : g.channels;

  constexpr int kDepth = 18;  // One batch covers 64 channels shared by up to 144 blocks.
  const Groups group(end - begin);
  for (int first = begin; first < end; first += group.count) {
    const int channel = first + group.index;
    const double2* partials = reinterpret_cast<double2*>(scratch.partials) + int64(channel) * terms;
    Sums sums = strided_sum<kDepth>(group.lane, channel < end ? terms : 0, group.lanes, [&](int k) {
      const double2 partial = __ldcg(partials + k);  // From L2, where the other blocks wrote.
      return Sums{partial.x, partial.y};
    });
    sums = lane_sum(sums, group.lanes);
    if (group.lane == 0 && channel < end) emit(channel, sums);
  }
}
