// Sums of (x - shift) and its square. They keep their digits while the shift is near the mean.
#pragma once
#include "common/reduce.cuh"

template <class T>
struct ShiftedSums {
  T shift = 0, sum = 0, squares = 0;
  int count = 0;

  DEVICE void add(T x) {
    const T deviation = x - shift;
    sum += deviation;
    squares += deviation * deviation;
    ++count;
  }

  // Moves the shift to the mean so far, so that an outlier does no harm as the first shift.
  DEVICE void recentre() {
    const T next = shift + sum * T(__fdividef(1.f, float(max(count, 1))));
    const T move = next - shift, rest = sum - T(count) * move;
    squares -= move * (sum + rest);
    sum = rest;
    shift = next;
  }

  // The sums of (x - centre) and its square, in the type of `centre`.
  template <class Wide>
  DEVICE Pair<Wide> around(Wide centre) const {
    const Wide offset = shift - centre, moved = sum + count * offset;
    return {moved, squares + offset * (sum + moved)};
  }
};
