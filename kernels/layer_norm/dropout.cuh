// The dropout mask as a function of seed, row and column, so that it need not be stored.
#pragma once
#include "common/vector.cuh"

// Philox4x32-10 (Salmon et al., 2011). The seed is half of the counter and the key is fixed,
// which turns the key schedule into constants.
DEVICE uint4 philox(uint64 index, uint64 seed) {
  uint4 c = {unsigned(index), unsigned(index >> 32), unsigned(seed), unsigned(seed >> 32)};
#pragma unroll
  for (unsigned round = 0; round < 10; ++round) {
    const uint64 a = uint64(0xD2511F53u) * c.x, b = uint64(0xCD9E8D57u) * c.z;
    c = {unsigned(b >> 32) ^ c.y ^ round * 0x9E3779B9u, unsigned(b),
         unsigned(a >> 32) ^ c.w ^ round * 0xBB67AE85u, unsigned(a)};
  }
  return c;
}

// 16 random bits for each of N columns from `column` on, a multiple of N. One call of the
// generator serves 8 columns; with more bits each it would be slower than memory.
template <int N>
struct Draws {
  uint4 bits;

  DEVICE Draws(uint64 seed, int64 row, int width, int column) {
    bits = philox(row * ((width + 7u) / 8) + column / 8u, seed);
    if (N < 8 && column & 4) bits.x = bits.z, bits.y = bits.w;
    if (N < 4 && column & 2) bits.x = bits.y;
  }

  // Compares the draw as the upper half of a word; the lower half of `limit` is all ones.
  DEVICE bool exceeds(int lane, unsigned limit) const {
    const unsigned word = lane < 2 ? bits.x : lane < 4 ? bits.y : lane < 6 ? bits.z : bits.w;
    return (lane % 2 ? word : word << 16) > limit;
  }
};
