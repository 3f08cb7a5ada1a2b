// The activations that batch norm can end with. A NaN passes through each of them.
#pragma once
#include "walk.cuh"

enum class Activation { none, relu, leaky_relu, silu };
constexpr Activation kActivation = Activation::ACTIVATION;

// The derivative depends on the sign alone, so one bit per element can stand in for the input.
constexpr bool kPiecewise = kActivation == Activation::relu || kActivation == Activation::leaky_relu;

DEVICE bool is_open(Acc x) { return !(x <= 0); }

DEVICE Acc sigmoid(Acc x) {
  // The fast forms are good to about 1e-6, which a 16-bit result cannot show.
  if constexpr (sizeof(T) == 2) return __fdividef(1.f, 1.f + __expf(-x));
  else return 1 / (1 + exp(-x));
}

DEVICE Acc gate(Acc value, bool open, Acc negative_slope) {
  return open ? value : kActivation == Activation::relu ? 0 : value * negative_slope;
}

DEVICE Acc activate(Acc x, Acc negative_slope) {
  if constexpr (kPiecewise) return gate(x, is_open(x), negative_slope);
  else if constexpr (kActivation == Activation::silu) return x * sigmoid(x);
  else return x;
}

// The gradient at the activation's input x, from the gradient at its output.
DEVICE Acc activate_backward(Acc gradient, Acc x, Acc negative_slope) {
  if constexpr (kPiecewise) {
    return gate(gradient, is_open(x), negative_slope);
  } else if constexpr (kActivation == Activation::silu) {
    const Acc s = sigmoid(x);
    return gradient * s * (1 + x * (1 - s));
  } else {
    return gradient;
  }
}
