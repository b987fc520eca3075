"""The official training step, on the model, loss and optimiser of a checkout that the user has."""

import resource
import sys
import time

import torch

ARGUMENTS = {"cosine": {}, "rope": {"pos_embed": "RoPE100"}}


class OfficialStep:
    """The official step as its pretrain.py runs it: float16 on a GPU, each loss read at once."""

    def __init__(self, checkout, batch_size, positions="cosine", compiled=False):
        sys.path.insert(0, str(checkout))
        from models.criterion import MaskedMSE
        from models.croco import CroCoNet
        from utils import misc

        self.gpu = torch.cuda.is_available()
        self.device = "cuda" if self.gpu else "cpu"
        torch.backends.cudnn.benchmark = True
        self.model = CroCoNet(**ARGUMENTS[positions]).to(self.device)
        self.forward = torch.compile(self.model) if compiled else self.model
        self.loss, self.scaler = MaskedMSE(norm_pix_loss=True), misc.NativeScalerWithGradNormCount()
        groups = misc.get_parameter_groups(self.model, 0.05)
        self.optimizer = torch.optim.AdamW(groups, lr=1e-6, betas=(0.9, 0.95))
        self.views = torch.randn(2, batch_size, 3, 224, 224, device=self.device)

    def step(self):
        with torch.autocast("cuda", enabled=self.gpu):
            loss = self.loss(*self.forward(*self.views))
        loss.item()
        self.scaler(loss, self.optimizer, parameters=self.model.parameters())
        self.optimizer.zero_grad()
        if self.gpu:
            torch.cuda.synchronize()

    def seconds(self, steps):
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            self.step()
            times.append(time.perf_counter() - start)
        return times

    def product_flops_per_second(self):
        """Returns the rate of large matrix products, as `croco-jax benchmark` measures it."""
        side, dtype = (8192, torch.float16) if self.gpu else (2048, torch.float32)
        matrix, best = torch.randn(side, side, dtype=dtype, device=self.device), float("inf")
        for _ in range(6):
            start = time.perf_counter()
            [matrix @ matrix for _ in range(4)][-1][0, 0].item()
            best = min(best, (time.perf_counter() - start) / 4)
        return 2 * side**3 / best

    def peak_memory(self):
        if self.gpu:
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
