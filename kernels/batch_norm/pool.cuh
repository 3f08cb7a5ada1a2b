// A max pool that follows a ReLU, on channels-last images whose channels are whole vectors.
// Forward notes which tap of its window each output took, in a byte, and backward follows that.
#pragma once
#include "batch_norm/walk.cuh"

constexpr bool kPools = POOL_SIZE > 0;
constexpr int kPoolSize = kPools ? POOL_SIZE : 1, kPoolStride = kPools ? POOL_STRIDE : 1;
constexpr int kPoolPadding = POOL_PADDING, kTaps = kPoolSize * kPoolSize;

// Those of one vector, packed, or each would take a register.
template <int kBytes> struct BytesOf { using Type = typename WordOf<kBytes>::Type; };
template <> struct BytesOf<8> { using Type = uint64; };
using Choices = BytesOf<kLanes>::Type;

struct Pool {
  unsigned char* choices;  // Laid out as the output. A tap is its row times kPoolSize, plus its column.
  unsigned image_height;
  unsigned image_width;
  unsigned pooled_height;
  unsigned pooled_width;

  DEVICE Choices& choices_at(const Position& at) const { return *reinterpret_cast<Choices*>(choices + at.offset); }
};

struct Pixel {
  unsigned image;
  int row, column;

  DEVICE Pixel(unsigned index, unsigned height, unsigned width) {
    const unsigned line = index / width;
    image = line / height, row = line - image * height, column = index - line * width;
  }
};

// The same lanes of another pixel, in a tensor of this height and width. One that lies outside the
// image is moved to its edge, as a load behind a branch would wait for those before it.
DEVICE Position beside(const Columns& walk, Position at, unsigned image, int row, int column, int height, int width) {
  const unsigned index = (image * height + min(max(row, 0), height - 1)) * width + min(max(column, 0), width - 1);
  at.offset = int64(index) * walk.g.channels + walk.in_row;
  return at;
}

// The inputs of one vector of the output, which the walk then covers.
struct Window {
  static constexpr int kTensors = kTaps > 4 ? 8 : 4;  // By the registers that it takes.

  Elements inputs[kTaps];
  unsigned inside = 0;  // A bit for each tap.

  DEVICE Window() {}

  DEVICE Window(const Columns& walk, const Position& at, const Pool& pool, const T* input) {
    const Pixel pixel(walk.outer(at.step), pool.pooled_height, pool.pooled_width);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int row = pixel.row * kPoolStride - kPoolPadding + tap / kPoolSize;
      const int column = pixel.column * kPoolStride - kPoolPadding + tap % kPoolSize;
      inputs[tap] = beside(walk, at, pixel.image, row, column, pool.image_height, pool.image_width).load<Cache::kKeep>(input);
      inside |= (unsigned(row) < pool.image_height && unsigned(column) < pool.image_width) << tap;
    }
  }

  // The largest ReLU of normalised(input, lane). As in torch's pool, which sees rounded values, the
  // first of equal ones wins, and the last NaN.
  template <class Normalised>
  DEVICE Choices choose(Acc (&best)[kLanes], Normalised normalised) const {
    const auto rounded = [&](int tap) {
      Acc values[kLanes];
#pragma unroll
      for (int j = 0; j < kLanes; ++j) values[j] = normalised(inputs[tap][j], j);
      return Elements::of(values);
    };
    unsigned taps[kLanes];
    if (!choose_by_keys(best, taps, rounded)) choose_by_comparing(best, taps, rounded);
    Choices choices = 0;
#pragma unroll
    for (int j = 0; j < kLanes; ++j) choices |= Choices(taps[j]) << 8 * j;
    return choices;
  }

  DEVICE int first_tap() const { return __ffs(inside) - 1; }

  // A tap outside the image repeats one inside, so it is left out.
  template <class Rounded>
  DEVICE void choose_by_comparing(Acc (&best)[kLanes], unsigned (&taps)[kLanes], Rounded rounded) const {
#pragma unroll
    for (int j = 0; j < kLanes; ++j) best[j] = 0, taps[j] = first_tap();
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const Elements values = rounded(tap);
#pragma unroll
      for (int j = 0; j < kLanes; ++j)
        if (inside >> tap & 1 && (values[j] > best[j] || values[j] != values[j])) best[j] = values[j], taps[j] = tap;
    }
  }

  // For 16-bit types, in half the instructions. A key has a value's bits above a rank that falls
  // with the tap, so the largest key wins, and no negative value does. False if it meets a NaN,
  // which rounding always makes positive.
  template <class Rounded>
  DEVICE bool choose_by_keys(Acc (&best)[kLanes], unsigned (&taps)[kLanes], Rounded rounded) const {
    if constexpr (sizeof(T) != 2) return false;
    else {
      int keys[kLanes];
#pragma unroll
      for (int j = 0; j < kLanes; ++j) keys[j] = kTaps - first_tap();
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const Elements values = rounded(tap);
        const unsigned rank = inside >> tap & 1 ? kTaps - tap : 0;
#pragma unroll
        for (int j = 0; j < kLanes; ++j)
          keys[j] = max(keys[j], int(__byte_perm(rank, values.units[j / 2], j % 2 ? 0x7610 : 0x5410)));
      }
      bool has_nan = false;
#pragma unroll
      for (int j = 0; j < kLanes; ++j) {
        best[j] = Packing<T>::get(keys[j], 1), taps[j] = kTaps - (keys[j] & 0xffff);
        has_nan |= best[j] != best[j];
      }
      return !has_nan;
    }
  }
};

// The inputs that one vector of the output took.
struct Chosen {
  Window window;
  Choices choices;

  DEVICE Acc operator[](int lane) const {
    Acc input = window.inputs[0][lane];
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
      const Acc candidate = window.inputs[tap][lane];  // Read first, or the compiler indexes memory.
      if ((unsigned(choices >> 8 * lane) & 0xff) == tap) input = candidate;
    }
    return input;
  }
};

// The outputs whose windows hold one vector of the input.
struct Takers {
  static constexpr int kSide = (kPoolSize + kPoolStride - 1) / kPoolStride, kCount = kSide * kSide;
  static constexpr unsigned kNoTap = 0xff;
  static_assert(kCount <= 4);

  Elements gradients[kCount];
  Choices choices[kCount];
  unsigned taps = 0;  // A byte for each: which tap of its window this vector is.

  DEVICE Takers() {}

  DEVICE Takers(const Columns& walk, const Position& at, const Pool& pool, const T* grad_output) {
    const Pixel pixel(walk.outer(at.step), pool.image_height, pool.image_width);
    const unsigned y = pixel.row + kPoolPadding, x = pixel.column + kPoolPadding;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const int row = y / kPoolStride - k / kSide, column = x / kPoolStride - k % kSide;
      const unsigned down = y - row * kPoolStride, across = x - column * kPoolStride;
      const bool holds = down < kPoolSize && across < kPoolSize && unsigned(row) < pool.pooled_height &&
                         unsigned(column) < pool.pooled_width;
      const Position taker = beside(walk, at, pixel.image, row, column, pool.pooled_height, pool.pooled_width);
      gradients[k] = taker.load<Cache::kKeep>(grad_output);
      choices[k] = pool.choices_at(taker);
      taps |= (holds ? down * kPoolSize + across : kNoTap) << 8 * k;
    }
  }

  DEVICE Elements gradient() const {
    Acc sums[kLanes] = {};
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const uint64 mine = __byte_perm(taps, 0, 0x1111 * k), differences = choices[k] ^ (mine << 32 | mine);
#pragma unroll
      for (int j = 0; j < kLanes; ++j)
        if (!(differences & 0xffull << 8 * j)) sums[j] += gradients[k][j];
    }
    return Elements::of(sums);
  }
};
