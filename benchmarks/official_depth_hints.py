"""Makes a checkout of nianticlabs/depth-hints run on a CPU with today's libraries."""

import functools
import sys
import unittest.mock

import PIL.Image
import torch


def adopt(checkout):
    sys.path.insert(0, checkout)
    for unused in ("IPython", "skimage", "skimage.transform", "six", "six.moves"):
        sys.modules.setdefault(unused, unittest.mock.MagicMock())
    PIL.Image.ANTIALIAS = PIL.Image.Resampling.LANCZOS
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
    sample = torch.nn.functional.grid_sample
    torch.nn.functional.grid_sample = functools.partial(sample, align_corners=True)
