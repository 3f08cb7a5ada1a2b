// How the threads of a batch-norm kernel cover a dense (outer, channels, inner) tensor.
//
// blockIdx.x picks a tile of channels and blockIdx.y a share of its data. Under every walk a
// lane of a thread stays on one channel throughout, so sums and coefficients live in registers.
#pragma once
#include "common/vector.cuh"

using T = INPUT_T;
using Acc = ACCUMULATOR_T;

constexpr int kThreads = THREADS;
constexpr int kMaxTileChannels = MAX_TILE_CHANNELS;
constexpr int kLanes = kVectorBytes / sizeof(T);
using Elements = Vector<T, kLanes>;

// Float64 has no wider type for its sums, so its squares are taken around the mean of all ranks.
constexpr bool kCentred = sizeof(T) == 8;

// Made by syncnorm/_batch_norm/cuda/tiling.py, which describes the fields.
struct Geometry {
  int64 total;
  int64 row_length;
  int64 inner;
  int channels;
  int folded_channels;
  int tile_channels;
  int span_channels;
  int width;
  int steps;
  unsigned plane_vectors;
  unsigned channel_vectors;
  unsigned magic;
  unsigned shift;
};

// A small layer runs more instructions outside its main loop than inside, so each of those counts.
// A division takes 25 of them, and most need none.
DEVICE int divided(int a, int b) { return b == 1 ? a : a < b ? 0 : a == b ? 1 : a / b; }
DEVICE int modulo(int a, int b) { return a < b ? a : a % b; }
// For numbers up to 2^20, where float32 is exact enough.
DEVICE int small_quotient(int a, int b) { return __fdividef(a + .5f, b); }

// One vector of the tensor, as a thread meets it.
struct Position {
  int64 offset;
  int64 bits_index;  // Its byte in the activation's open bits.
  unsigned lanes;    // The lanes that are this thread's to use.
  bool whole;        // Aligned and inside the tensor: one load reads it.
  int step;          // Which of the thread's vectors it is.

  template <Cache kCache>
  DEVICE Elements load(const T* tensor) const {
    return whole ? Elements::load<kCache>(tensor + offset)
                 : Elements::load_lanes(tensor + offset, lanes);
  }

  DEVICE void store(T* tensor, const Acc (&values)[kLanes]) const {
    const Elements v = Elements::of(values);
    if (whole && lanes == Elements::kAllLanes) v.store(tensor + offset);
    else v.store_lanes(tensor + offset, lanes);
  }

  // Visits those of the thread's lanes that are among `valid`.
  template <class Visit>
  DEVICE void for_lanes(unsigned valid, Visit visit) const {
    valid &= lanes;
    if (valid == Elements::kAllLanes) {
#pragma unroll
      for (int j = 0; j < kLanes; ++j) visit(j);
    } else {
#pragma unroll
      for (int j = 0; j < kLanes; ++j)
        if (valid >> j & 1) visit(j);
    }
  }
};

// For channels-last tensors and small planes: the tensor is a matrix with rows of all channels,
// and a thread goes down one column of vectors. Each of its lanes may have another channel.
struct Columns {
  static constexpr int kSlots = kLanes;
  static constexpr int kLoads = 8;  // In flight per thread, within its share of the registers.
  static DEVICE int slot(int lane) { return lane; }

  const Geometry& g;
  int row, column, rows, steps;
  int64 in_row, start, stride;

  DEVICE explicit Columns(const Geometry& geometry) : g(geometry) {
    row = small_quotient(threadIdx.x, g.width);
    column = (threadIdx.x - row * g.width) * kLanes;
    rows = small_quotient(kThreads, g.width);
    in_row = int64(blockIdx.x) * g.width * kLanes + column;
    start = (blockIdx.y * rows + row) * g.row_length + in_row;
    stride = gridDim.y * rows * g.row_length;
    steps = row < rows && in_row < g.row_length ? g.steps : 0;
    if (steps > 0 && start + (steps - 1) * stride >= g.total) --steps;
  }

  // Rows that are not whole vectors, and too few to be folded, are taken element by element.
  DEVICE bool has_vectors() const { return g.row_length % kLanes == 0; }
  DEVICE bool may_overhang() const { return g.total % kLanes; }

  // The row of a vector. Unless rows are folded, that is its outer index.
  DEVICE int64 outer(int step) const { return (int64(step) * gridDim.y + blockIdx.y) * rows + row; }

  // A loop keeps `offset` as it goes, which spares it a wide product for each vector.
  DEVICE Position whole_at(int step, int64 offset) const {
    return {offset, int64(uint64(offset) / kLanes), Elements::kAllLanes, true, step};
  }

  DEVICE Position at(int step, bool whole) const {
    const int64 offset = start + step * stride, vector = uint64(offset) / kLanes;
    if (whole) return whole_at(step, offset);
    const unsigned lanes = first_lanes<kLanes>(min(g.total - offset, g.row_length - in_row));
    // A spare byte of open bits per row keeps two rows from writing to the same one.
    const int spare = has_vectors() ? 0 : outer(step);
    return {offset, vector + spare, lanes, whole, step};
  }

  // Calls visit(slot, channel within the tile) for each slot.
  template <class Visit>
  DEVICE void for_slots(Visit visit) const {
    int channel = small_quotient(column, run()), within = column - channel * run();
    channel = modulo(channel, g.tile_channels);
#pragma unroll
    for (int j = 0; j < kSlots; ++j) {
      visit(j, channel);
      if (++within == run()) {
        within = 0;
        if (++channel == g.tile_channels) channel = 0;
      }
    }
  }

  // The block's slots, in thread order, form an array [repeats][tile_channels][run].
  DEVICE int run() const { return int(g.inner); }
  DEVICE int repeats() const { return rows * divided(g.width * kLanes, g.tile_channels * run()); }
};

// For large planes: a team of `width` threads goes through the planes of one channel. Ragged
// planes start or end inside a vector, and share it with their neighbour, lane by lane.
template <bool kRagged>
struct Planes {
  static constexpr int kSlots = 1;
  static constexpr int kLoads = 4;
  static DEVICE int slot(int) { return 0; }

  const Geometry& g;
  int team, channel, steps;
  unsigned start, stride;
  int64 in_row;

  DEVICE explicit Planes(const Geometry& geometry) : g(geometry) {
    team = small_quotient(threadIdx.x, g.width);
    channel = blockIdx.x * g.tile_channels + team;
    in_row = channel * g.inner;
    start = blockIdx.y * g.width + threadIdx.x - team * g.width;
    stride = gridDim.y * g.width;
    steps = channel < g.channels ? g.steps : 0;
    if (steps > 0 && start + (steps - 1) * stride >= g.channel_vectors) --steps;
  }

  DEVICE bool has_vectors() const { return true; }
  DEVICE bool may_overhang() const { return kRagged; }

  DEVICE unsigned outer(int step) const {
    const unsigned index = start + step * stride;
    return (__umulhi(index, g.magic) + index) >> g.shift;  // / plane_vectors
  }

  DEVICE int64 plane_start(unsigned sample) const { return sample * g.row_length + in_row; }

  DEVICE Position at(int step, bool whole) const {
    const unsigned sample = outer(step);
    const unsigned along = start + step * stride - sample * g.plane_vectors;
    const int64 first = plane_start(sample);
    const int head = kRagged ? first & (kLanes - 1) : 0;
    const int64 offset = first - head + int64(along) * kLanes;
    if (!kRagged) return {offset, int64(uint64(offset) / kLanes), Elements::kAllLanes, whole, step};

    // Only the last two vectors can lack lanes at their end; for those, 32 bits are enough.
    const int left = unsigned(g.inner) + head - along * kLanes;
    unsigned lanes = along + 2 < g.plane_vectors ? Elements::kAllLanes : first_lanes<kLanes>(left);
    if (along == 0) lanes &= ~0u << head;
    // A spare byte of open bits per plane keeps two planes from writing to the same one.
    const int64 plane = int64(sample) * g.channels + channel;
    return {offset, int64(uint64(offset) / kLanes) + plane, lanes, whole, step};
  }

  DEVICE Position whole_at(int step, int64) const { return at(step, true); }

  template <class Visit>
  DEVICE void for_slots(Visit visit) const { visit(0, team); }

  DEVICE int run() const { return g.width; }
  DEVICE int repeats() const { return 1; }
};

// A second pass starts where the first has ended, to find that part of the tensor still in L2. For
// the same reason local_stats goes backwards, after a convolution. In backward that gains nothing.
enum class Order { kForwards, kBackwards };

// Calls use(position, load(position)) for each of this thread's vectors, in batches; load() reads
// kTensors tensors. prepare() runs once in every thread, while the first loads are in flight;
// settle() runs between batches. kIsLight says that use() takes only a few instructions.
template <int kTensors, Order kOrder, bool kIsLight = false, class Walk, class Load, class Prepare, class Use, class Settle>
DEVICE void traverse(const Walk& walk, bool aligned, Load load, Prepare prepare, Use use,
                     Settle settle) {
  constexpr int kDepth = Walk::kLoads / kTensors;
  // Vectors used between refills: fewer keep more loads in flight, but single ones wait on others.
  constexpr int kRefill = kDepth > 2 ? 2 : 1;
  static_assert(kDepth % kRefill == 0);
  int whole = aligned && walk.has_vectors() ? walk.steps : 0;
  if (walk.may_overhang())
    while (whole > 0 && walk.at(whole - 1, true).offset + kLanes > walk.g.total) --whole;

  int left = whole;
  const auto step_of = [&](int k) { return kOrder == Order::kForwards ? whole - left + k : left - 1 - k; };
  const int64 stride = kOrder == Order::kForwards ? walk.stride : -int64(walk.stride);
  int64 to_load = walk.at(step_of(0), true).offset, to_use = to_load;
  decltype(load(walk.at(0, true))) held[kDepth];
#pragma unroll
  for (int k = 0; k < kDepth; ++k, to_load += stride)
    if (k < left) held[k] = load(walk.whole_at(step_of(k), to_load));
  prepare();

  const auto batch = [&](bool is_far_from_end) {
#pragma unroll
    for (int part = 0; part < kDepth; part += kRefill) {
#pragma unroll
      for (int k = part; k < part + kRefill; ++k, to_use += stride)
        if (is_far_from_end || k < left) use(walk.whole_at(step_of(k), to_use), held[k]);
#pragma unroll
      for (int k = part; k < part + kRefill; ++k, to_load += stride)
        if (is_far_from_end || kDepth + k < left) held[k] = load(walk.whole_at(step_of(kDepth + k), to_load));
    }
    left -= kDepth;
    if (is_far_from_end || left > 0) settle();
  };
  // A load behind a branch waits for all those before it, so the first loop has no conditions. But
  // the compiler then moves its loads behind all its work, which costs a long batch more.
  constexpr bool kIsLong = !kIsLight && !MASKED && Walk::kSlots > 1 && kDepth >= 4;
#pragma unroll 1
  while (!kIsLong && left >= 2 * kDepth) batch(true);
#pragma unroll 1
  while (left > 0) batch(false);
#pragma unroll 1
  for (int step = whole; step < walk.steps; ++step) {
    const Position position = walk.at(step, false);
    use(position, load(position));
    settle();
  }
}

// One thread per channel of the tile calls make(channel, place in the tile, is_owner), and every
// thread takes the results for its slots. Of the whole grid, one thread owns each channel.
template <class Walk, class Value, class Make>
DEVICE void share_by_channel(const Walk& walk, Value (&mine)[Walk::kSlots], Make make) {
  __shared__ Value table[kMaxTileChannels];
  const Geometry& g = walk.g;
  const int folded = blockIdx.x * g.tile_channels + threadIdx.x;
  if (threadIdx.x < g.tile_channels && folded < g.folded_channels)
    table[threadIdx.x] =
        make(modulo(folded, g.channels), threadIdx.x, blockIdx.y == 0 && folded < g.channels);
  __syncthreads();
  walk.for_slots([&](int slot, int place) { mine[slot] = table[place]; });
}
