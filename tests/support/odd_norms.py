"""Batch norms with a forward of their own, as real models have them."""

import functools

import torch
from torch import batch_norm as imported_by_name
from torch import nn
from torch.nn.functional import batch_norm


class FoldsTime(nn.BatchNorm1d):
    """For (N, T, C, L)."""

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class Slimmable(nn.BatchNorm2d):
    """It has more channels than its input."""

    inplace = True  # For its activation.

    def forward(self, x):
        mean, var, weight, bias = (
            each[: x.shape[1]]
            for each in (self.running_mean, self.running_var, self.weight, self.bias)
        )
        normalised = batch_norm(x, mean, var, weight, bias, training=self.training)
        return nn.functional.leaky_relu(normalised, inplace=self.inplace) + x


class BesideAnInstanceNorm(nn.BatchNorm2d):
    def forward(self, x):
        state = self.weight, self.bias, self.running_mean, self.running_var, self.training
        return imported_by_name(x, *state, 0.2, 1e-3, False) + nn.functional.instance_norm(x)


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return (x - x.mean((0, 2, 3), keepdim=True)) * self.weight.view(-1, 1, 1) + self.bias.sum()


def with_instance_forward(layer):
    layer.forward = functools.partial(nn.BatchNorm2d.forward, layer)
    return layer


def parametrised(layer):
    return nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus())


def odd_net(device, more=()):
    """For (N, 3, 6, 6)."""
    torch.manual_seed(1)
    layers = [
        *(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), FoldsTime(6), Slimmable(9), nn.Tanh()),
        *(BesideAnInstanceNorm(4), nn.Tanh(), nn.Flatten(2), nn.BatchNorm1d(4), nn.SiLU()),
        *(nn.Unflatten(2, (6, 6)), *(each for make in more for each in (make(4), nn.Tanh()))),
    ]
    return nn.Sequential(*layers, nn.Conv2d(4, 2, 1)).to(device, torch.float64)
