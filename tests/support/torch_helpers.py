"""Small networks, and the comparison of a replaced model with PyTorch's own."""

import copy

import torch
from torch import nn

from poolserve.torch import replace_pooling


class ResidualBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)
        )

    def forward(self, x):
        return torch.relu(x + self.body(x))


class InceptionBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convolution = nn.Conv2d(channels, 4, 3, padding=1)
        self.projection = nn.Sequential(
            nn.MaxPool2d(3, 1, 1, ceil_mode=True), nn.Conv2d(channels, 4, 1)
        )
        self.average = nn.AvgPool2d(3, 1, 1)

    def forward(self, x):
        return torch.cat([self.convolution(x), self.projection(x), self.average(x)], 1)


def create_resnet():
    stem = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*stem, ResidualBlock(8), *head)


def create_googlenet():
    stem = nn.Conv2d(3, 8, 3), nn.MaxPool2d(3, 2, ceil_mode=True), nn.ReLU(inplace=True)
    head = nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, 5)
    return nn.Sequential(*stem, InceptionBlock(8), *head)


def compute_results(function, x, parameters=()):
    """Return the outputs of `function(x)`, and the gradients of the first one."""
    x = x.detach().requires_grad_()
    result = function(x)
    outputs = result if isinstance(result, tuple) else (result,)
    y = outputs[0]
    grad_y = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y)
    return [*outputs, *torch.autograd.grad(y, [x, *parameters], grad_y)]


def assert_same_results(actual_function, expected_function, x, **tolerances):
    """Compare the outputs, the gradients of `x` and those of any parameters."""
    actual, expected = (
        compute_results(function, x, getattr(function, "parameters", tuple)())
        for function in (actual_function, expected_function)
    )
    torch.testing.assert_close(actual, expected, **tolerances)


def create_replaced_copy(model, client=None):
    return replace_pooling(copy.deepcopy(model), client)
