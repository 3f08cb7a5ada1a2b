// Which elements count. The mask is a dense [outer][inner] array of bytes, shared by all channels.
//
// load() only fetches, so that it can be in flight beside the tensors' loads, and valid() makes a
// bit for each lane of what it fetched.
#pragma once
#include "common/reduce.cuh"
#include "batch_norm/walk.cuh"

constexpr bool kMasked = MASKED;

using Byte = unsigned char;

struct NoMask {
  struct Fetched {};

  template <class Walk>
  DEVICE NoMask(const Walk&, const Byte*) {}
  DEVICE Fetched load(const Position&) const { return {}; }
  DEVICE unsigned valid(Fetched) const { return Elements::kAllLanes; }
};

// With kOneLoad, a single load fetches all the flags of a vector.
template <class Walk, bool kOneLoad>
struct Mask;

template <bool kOneLoad>
struct Mask<Columns, kOneLoad> {
  using Fetched = unsigned;

  const Geometry& g;
  const Byte* start;  // The flags of the sample in which the thread's first vector begins.
  int64 stride;
  int channel, within;  // Of the first lane.

  // All lanes are then channels of one position.
  static DEVICE bool takes_one_load(const Geometry& g, const Byte*) {
    return g.inner == 1 && g.channels % kLanes == 0;
  }

  DEVICE Mask(const Columns& walk, const Byte* flags) : g(walk.g) {
    const int64 plane = walk.start / g.inner, sample = plane / g.channels;
    start = flags + sample * g.inner;
    stride = walk.stride / g.channels;
    channel = plane - sample * g.channels;
    within = walk.start - plane * g.inner;
  }

  DEVICE Fetched load(const Position& at) const {
    const Byte* flags = start + at.step * stride;
    if (kOneLoad) return *flags;
    unsigned bits = 0;
    int c = channel, i = within;
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      if (at.lanes >> j & 1) bits |= (flags[i] != 0) << j;
      if (++i == int(g.inner)) {
        i = 0;
        if (++c == g.channels) c = 0, flags += g.inner;
      }
    }
    return bits;
  }

  DEVICE unsigned valid(Fetched fetched) const {
    return kOneLoad && fetched ? Elements::kAllLanes : fetched;
  }
};

template <bool kRagged, bool kOneLoad>
struct Mask<Planes<kRagged>, kOneLoad> {
  using Fetched = uint2;  // A byte for each lane.

  const Planes<kRagged>& walk;
  const Byte* flags;

  static DEVICE bool takes_one_load(const Geometry&, const Byte* flags) {
    return !kRagged && kLanes >= 4 && reinterpret_cast<uint64>(flags) % kLanes == 0;
  }

  DEVICE Fetched load(const Position& at) const {
    const int64 sample = walk.outer(at.step), inner = walk.g.inner;
    const Byte* mine = flags + sample * inner + (at.offset - walk.plane_start(sample));
    if (kOneLoad && kLanes == 8) return *reinterpret_cast<const uint2*>(mine);
    if (kOneLoad) return {*reinterpret_cast<const unsigned*>(mine), 0};
    Fetched bytes = {};
#pragma unroll
    for (int j = 0; j < kLanes; ++j)
      if (at.lanes >> j & 1) (j < 4 ? bytes.x : bytes.y) |= unsigned(mine[j]) << 8 * (j % 4);
    return bytes;
  }

  DEVICE unsigned valid(Fetched bytes) const {
    // The product gathers the lowest bit of each byte in the top one.
    const auto bits = [](unsigned word) { return __vsetne4(word, 0) * 0x01020408u >> 24; };
    return kLanes == 8 ? bits(bytes.x) | bits(bytes.y) << 4 : bits(bytes.x);
  }
};

// By choice, not by a product: what stands at a position that does not count may be NaN.
DEVICE void keep_valid(unsigned valid, Acc (&values)[kLanes]) {
#pragma unroll
  for (int j = 0; j < kLanes; ++j) values[j] = valid >> j & 1 ? values[j] : 0;
}

// Gives `write` the number of flags that are set. The grid's first warps share the work, and meet
// in `tally`, which is zero before and after: arrivals above bit 48, and the count below.
template <class Write>
DEVICE void count_valid(const Byte* flags, int64 size, uint64* tally, Write write) {
  constexpr int kMostWarps = 1024;
  constexpr uint64 kArrival = 1ull << 48;
  const int64 thread = (int64(blockIdx.y) * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
  const int64 in_grid = int64(gridDim.x) * gridDim.y * (kThreads / kWarp);
  const int64 warps = min(min(in_grid, int64(kMostWarps)), size / (kWarp * kVectorBytes) + 1);
  if (thread >= warps * kWarp) return;

  uint64 mine = 0;
  const int64 vectors = all_aligned(flags) ? size / kVectorBytes : 0;
  for (int64 i = thread; i < vectors; i += warps * kWarp) {
    const uint4 v = reinterpret_cast<const uint4*>(flags)[i];
    const auto set = [](unsigned word) { return __popc(__vsetne4(word, 0)); };
    mine += set(v.x) + set(v.y) + set(v.z) + set(v.w);
  }
  for (int64 i = vectors * kVectorBytes + thread; i < size; i += warps * kWarp) mine += flags[i] != 0;
  mine = lane_sum(mine, kWarp);
  if (threadIdx.x % kWarp) return;
  const uint64 so_far = atomicAdd(tally, kArrival + mine) + kArrival + mine;
  if (so_far / kArrival == warps) write(double(so_far % kArrival)), *tally = 0;
}
