// The activations that batch norm can end with. A NaN passes through each of them.
//
// Each is one functor here, and one row of the same name in syncnorm/_batch_norm/activations.py.
#pragma once
#include "batch_norm/walk.cuh"

// The fast forms are good to about 1e-6, which a 16-bit result cannot show. Unlike __expf and
// __fdividef, they spend no instructions on values below 1e-38, which they take for 0.
constexpr bool kFastMath = sizeof(T) == 2;

DEVICE Acc exponential(Acc x) {
  if (!kFastMath) return exp(x);
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(float(x) * 1.442695041f));
  return power;
}

DEVICE Acc quotient(Acc a, Acc b) {
  if (!kFastMath) return a / b;
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(float(b)));
  return a * inverse;
}

DEVICE Acc sigmoid(Acc x) { return quotient(1, 1 + exponential(-x)); }

namespace activations {

// A smooth activation has apply(x) and derivative(x).
struct Smooth {
  static constexpr bool kPiecewise = false, kLeaks = false;
};

// A piecewise one is x where is_open(x), so that one bit per element can stand in for x in
// backward. Elsewhere it is closed(x), a constant, or if it leaks x times the negative slope.
struct Piecewise {
  static constexpr bool kPiecewise = true, kLeaks = false;
  static DEVICE Acc closed(Acc) { return 0; }
};

struct none : Smooth {
  static DEVICE Acc apply(Acc x) { return x; }
  static DEVICE Acc derivative(Acc) { return 1; }
};

struct relu : Piecewise {
  static DEVICE bool is_open(Acc x) { return !(x <= 0); }
};

struct leaky_relu : Piecewise {
  static constexpr bool kLeaks = true;
  static DEVICE bool is_open(Acc x) { return x > 0; }  // At a NaN, torch's gradient leaks.
};

struct relu6 : Piecewise {
  static DEVICE bool is_open(Acc x) { return !(x <= 0 || x >= 6); }
  static DEVICE Acc closed(Acc x) { return x >= 6 ? 6 : 0; }
};

struct silu : Smooth {
  static DEVICE Acc apply(Acc x) { return x * sigmoid(x); }
  static DEVICE Acc derivative(Acc x) {
    const Acc s = sigmoid(x);
    return s * (1 + x * (1 - s));
  }
};

struct hardswish : Smooth {
  static DEVICE Acc apply(Acc x) { return x * fmin(fmax(x + 3, Acc(0)), Acc(6)) * Acc(1. / 6); }
  static DEVICE Acc derivative(Acc x) { return x <= -3 ? 0 : x >= 3 ? 1 : x * Acc(1. / 3) + Acc(.5); }
};

struct gelu : Smooth {
  // The normal distribution's share below x, given exp(-x² / 2).
  static DEVICE Acc below(Acc x, Acc bell) {
    if constexpr (!kFastMath) return (1 + erf(x * Acc(0.7071067811865476))) / 2;
    // Abramowitz and Stegun, 26.2.17: good to 1e-7, and it shares the exponential.
    const Acc t = quotient(1, 1 + Acc(0.2316419) * fabs(x));
    const Acc high = Acc(1.781477937) + t * (Acc(-1.821255978) + t * Acc(1.330274429));
    const Acc tail = bell * Acc(0.3989422804014327) * t * (Acc(0.319381530) + t * (Acc(-0.356563782) + t * high));
    return x > 0 ? 1 - tail : tail;
  }
  static DEVICE Acc apply(Acc x) { return x * below(x, exponential(x * x * Acc(-.5))); }
  static DEVICE Acc derivative(Acc x) {
    const Acc bell = exponential(x * x * Acc(-.5));
    return below(x, bell) + x * bell * Acc(0.3989422804014327);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u).
struct gelu_tanh : Smooth {
  static constexpr Acc kLinear = 2 * 0.7978845608028654, kCubic = 2 * 0.7978845608028654 * 0.044715;
  static DEVICE Acc apply(Acc x) { return x * sigmoid(x * (kLinear + kCubic * x * x)); }
  static DEVICE Acc derivative(Acc x) {
    const Acc s = sigmoid(x * (kLinear + kCubic * x * x));
    return s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x);
  }
};

// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). From x = 30 on it is 1.
struct mish : Smooth {
  static DEVICE Acc apply(Acc x) {
    const Acc e = exponential(fmin(x, Acc(30))), n = e * (e + 2);
    return x * quotient(n, n + 2);
  }
  static DEVICE Acc derivative(Acc x) {
    if (x > 30) return 1;
    const Acc e = exponential(x), n = e * (e + 2), inverse = quotient(1, n + 2);
    return n * inverse + 4 * x * (e * inverse) * ((e + 1) * inverse);
  }
};

}  // namespace activations

using Activation = activations::ACTIVATION;
constexpr bool kPiecewise = Activation::kPiecewise;

template <class A> constexpr bool kActivates = true;
template <> constexpr bool kActivates<activations::none> = false;
constexpr bool kHasActivation = kActivates<Activation>;

template <class A = Activation>
DEVICE bool is_open(Acc x) {
  if constexpr (A::kPiecewise) return A::is_open(x);
  else return true;
}

// The gradient at a piecewise activation's input.
DEVICE Acc let_through(Acc gradient, bool open, Acc negative_slope) {
  return open ? gradient : Activation::kLeaks ? gradient * negative_slope : 0;
}

template <class A = Activation>
DEVICE Acc activate(Acc x, Acc negative_slope) {
  if constexpr (A::kPiecewise) return A::is_open(x) ? x : A::kLeaks ? x * negative_slope : A::closed(x);
  else return A::apply(x);
}

// The gradient at the activation's input x, from the gradient at its output.
template <class A = Activation>
DEVICE Acc activate_backward(Acc gradient, Acc x, Acc negative_slope) {
  if constexpr (A::kPiecewise) return let_through(gradient, A::is_open(x), negative_slope);
  else return gradient * A::derivative(x);
}
