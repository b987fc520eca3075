"""PyTorch modules that run and train the transformer models which `croco-jax export` writes.

This folder needs only PyTorch, NumPy and safetensors. It can be copied into a project under any
name but `torch`. It is part of croco_jax, and under the Apache License 2.0.
"""

from .heads import ConvNextHead, DptHead, LinearHead, PoseHead, ProbeHead
from .loading import load, load_backbone
from .models import Backbone, CroCo, Downstream, normalize
from .pointmap import Pointmap
from .transformer import Decoder, Encoder

__all__ = [
    "Backbone",
    "ConvNextHead",
    "CroCo",
    "Decoder",
    "Downstream",
    "DptHead",
    "Encoder",
    "LinearHead",
    "Pointmap",
    "PoseHead",
    "ProbeHead",
    "load",
    "load_backbone",
    "normalize",
]
