"""The reference models in PyTorch fp16, in its fastest set-ups."""

import copy
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench import models
from bench.gpu.rivals import Timer
from bench.gpu.settings import Settings
from bench.gpu.torch_timing import compiled, graphed, place

_LEAST_SQNR_DB = 15  # against float32; random weights magnify rounding
_RESIDUAL_GAIN = 0.3


@torch.no_grad()
def random_model(name: str) -> nn.Module:
    """Batch norms see data once and none is left at zero, so that every layer does real work."""
    torch.manual_seed(0)
    model = models.create(name, pretrained=False)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.clamp_(min=_RESIDUAL_GAIN)
        norm.bias.fill_(0.5)
        norm.momentum = 1.0
    if norms:
        model.train()(*map(torch.from_numpy, models.random_inputs(name, 8).values()))
    return model.eval()


def set_ups(
    name: str, inputs: dict[str, np.ndarray], kind: str, settings: Settings
) -> dict[str, Callable[[], Timer]]:
    """The "eager" set-ups or the "compiled" one."""
    torch.backends.cudnn.benchmark = True
    forms: dict[str, Callable[[nn.Module], Callable[..., torch.Tensor]]]
    if kind == "compiled":
        forms = {"fp16, compiled": partial(compiled, settings=settings)}
    elif name.startswith("resnet"):
        forms = {"fp16, cuDNN fusions": partial(_fused_resnet, settings=settings)}
    else:
        forms = {}
    if kind == "eager":
        forms["fp16, graph"] = lambda model: model
    model = random_model(name).to(place(settings))
    return {label: partial(_timer, model, form, inputs, settings) for label, form in forms.items()}


@torch.no_grad()
def _timer(
    model: nn.Module,
    form: Callable[[nn.Module], Callable[..., torch.Tensor]],
    inputs: dict[str, np.ndarray],
    settings: Settings,
) -> Timer:
    """The peer is given its input already in fp16 and channels-last."""
    dtype = torch.float32 if settings.rehearsal else torch.float16
    layout = {"dtype": dtype, "memory_format": torch.channels_last}
    tensors = [torch.from_numpy(array).to(place(settings)) for array in inputs.values()]
    expected = model(*(tensor[:2] for tensor in tensors))
    function = form(_folded(copy.deepcopy(model)).to(**layout))
    tensors = [t.to(**layout) if t.is_floating_point() else t for t in tensors]
    noise = function(*tensors)[:2].float() - expected
    sqnr = 10 * torch.log10(expected.square().sum() / noise.square().sum()).item()
    if not sqnr > _LEAST_SQNR_DB:
        raise ValueError(f"its output is only {sqnr:.1f} dB from float32")
    return graphed(partial(function, *tensors), settings)


def _folded(model: nn.Module) -> nn.Module:
    """Each batch norm goes into the convolution before it. timm's may hold an activation."""
    for parent in list(model.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, getattr(norm, "act", nn.Identity()))
    return model


def _fused_resnet(model: nn.Module, settings: Settings) -> Callable[..., torch.Tensor]:
    def conv_relu(
        conv: nn.Conv2d, x: torch.Tensor, skip: torch.Tensor | None = None
    ) -> torch.Tensor:
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        if settings.rehearsal:
            return torch.relu(conv(x) if skip is None else conv(x) + skip)
        if skip is None:
            return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, conv.weight, skip, 1.0, conv.bias, *geometry)

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = model.maxpool(conv_relu(model.conv1, x))
        for block in itertools.chain(model.layer1, model.layer2, model.layer3, model.layer4):
            *inner, last = (m for m in block.children() if isinstance(m, nn.Conv2d))
            skip = x if block.downsample is None else block.downsample(x)
            for conv in inner:
                x = conv_relu(conv, x)
            x = conv_relu(last, x, skip)
        return model.fc(x.mean((2, 3)))

    return forward
