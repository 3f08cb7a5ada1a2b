// How the watchdog sees an exchange, also in the replay of a graph: the kernel before it opens a
// ticket in host memory, and the kernel after it closes the ticket.
#pragma once
#include "common/vector.cuh"

enum Direction : unsigned { kClosed, kForward, kBackward };

// Where a kernel reports ranks that are at different layers.
struct Alarm {
  volatile uint64* mismatch;  // In host memory: the identity of the first.
  unsigned* halted;           // Until the host has heard, no running statistics move.

  DEVICE void raise(uint64 identity) const {
    if (!atomicExch(halted, 1)) *mismatch = identity;
  }
};

struct Ticket {
  uint4* slot;      // Null if nobody watches. It is the Slot of syncnorm/_distributed/watchdog.py.
  uint64 identity;  // syncnorm/_distributed/mismatch.py explains it, and the marks below.

  // One store, which also wipes the watchdog's mark. Called early, it is hidden behind the kernel.
  DEVICE void write(unsigned direction, unsigned channels = 0) const {
    if (slot && (blockIdx.x | blockIdx.y | threadIdx.x) == 0)
      __stwt(slot, uint4{unsigned(identity), unsigned(identity >> 32), channels, direction});
  }

  DEVICE unsigned tag() const { return identity >> 24 & 1 ? identity & 0xfffff : 0; }
  DEVICE unsigned modulus() const { return identity >> 43; }
  DEVICE int digits() const { return modulus() > 1 ? 32 - __clz(identity >> 26 & 0x1ffff) : 0; }

  DEVICE double forward_mark() const {
    const unsigned value = modulus() ? tag() % modulus() + modulus() * (identity >> 25 & 1) : 0;
    return ((value << digits()) + (tag() && digits())) * 0x1p-24;
  }

  DEVICE double backward_mark() const { return tag() ? -0x1p36 - tag() : 0; }

  // An exchange that has failed gives NaN, and an error of its own.
  DEVICE bool agrees_in_forward(double total) const {
    if (!(tag() && digits() && total >= 0 && total < 0x1p29)) return !(total < 0);
    const unsigned marks = uint64(total * 0x1p24) & 0xffffff, named = marks & (1u << digits()) - 1;
    return (marks >> digits()) % modulus() == named * (tag() % modulus()) % modulus();
  }

  DEVICE bool agrees_in_backward(double total) const {
    return !tag() || total != total || (total < 0 && total == floor(total * -0x1p-36) * backward_mark());
  }
};
