// How the watchdog sees an exchange, also in the replay of a graph: the kernel before it opens a
// ticket in host memory, and the kernel after it closes the ticket.
#pragma once
#include "common/vector.cuh"

enum Direction : unsigned { kClosed, kForward, kBackward };

struct Ticket {
  uint4* slot;   // Null if nobody watches. It is the Slot of syncnorm/_exchange/watchdog.py.
  uint64 identity;  // A tag of the layer's name, above 40 bits of an address.

  // One store, which also wipes the watchdog's mark. Called early, it is hidden behind the kernel.
  DEVICE void write(unsigned direction, unsigned channels = 0) const {
    if (slot && (blockIdx.x | blockIdx.y | threadIdx.x) == 0)
      __stwt(slot, uint4{unsigned(identity), unsigned(identity >> 32), channels, direction});
  }

  // What backward all-reduces in its last slot: see syncnorm/_exchange/mismatch.py.
  DEVICE uint64 mark() const { return identity >> 40 ? (1ull << 36) + (identity >> 40) : 0; }

  // Leaves word in host memory unless all ranks' marks were this one's. An exchange that has failed
  // gives NaN, and an error of its own.
  DEVICE void compare_marks(double sum, volatile uint64* mismatch) const {
    const uint64 total = sum;
    if (mark() && sum == sum && total != (total >> 36) * mark() && !*mismatch) *mismatch = identity;
  }
};
