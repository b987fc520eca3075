"""Reruns the papers' claims about pre-training, with equal budgets and three seeds.

python benchmarks/evidence.py OUT [--size=cpu|gpu|trial]

Each start is pre-trained on rendered rooms, fine-tuned for flow and for depth on a few other rooms,
and scored on rooms that neither step has seen. Run it again to continue. It writes `evidence.json`,
`evidence.md` and `evidence.png`. "trial" only shows that the script works.
"""

import argparse
import concurrent.futures
import json
import math
import os
import queue
import subprocess
import sys
from pathlib import Path

import matplotlib.figure
import numpy as np

from croco_jax.utils import files

# What each start changes in CroCo's pre-training, and the paper's NYUv2 delta1 for it.
STARTS = {
    "nothing": (None, None),
    "nothing, start_matching": (None, None),  # Not in the paper: flow/tiny's own initialisation.
    "MAE": ({"model.decoder.kind": "single", "task.mask_ratio": 0.75}, 79.0),
    "CroCo": ({}, 85.6),
    "CroCo, 2D transforms": ({}, 66.1),
    "CroCo, mask ratio 0.75": ({"task.mask_ratio": 0.75}, None),
    "CatBlock": ({"model.decoder.kind": "cat"}, 86.2),
    "relative improvement": ({"task.name": "relative_improvement"}, None),
}
TASKS = {"flow": ("epe", "end-point error, pixels"), "depth": ("abs_rel", "AbsRel")}
LABELLED = "rooms:500-519@all"
# Steps are of pre-training, flow and depth. A stack is its width, depth and heads.
CPU = dict(rooms=200, seeds=3, steps=(2500, 1000, 1000), batch=16, unseen="rooms:1000-1019@all")
CPU |= dict(stored=64, side=32, patch=4, encoder=(64, 2, 2), decoder=(64, 2, 2))
GPU = dict(rooms=500, steps=(30_000, 5000, 3000), batch=128)
GPU |= dict(stored=128, side=128, patch=8, encoder=(384, 6, 6), decoder=(256, 4, 4))
TRIAL = dict(rooms=2, seeds=1, steps=(2, 2, 2), unseen="rooms:1000-1000@all")
SIZES = {"cpu": CPU, "gpu": CPU | GPU, "trial": CPU | TRIAL}
# With the tiny configs' own settings, flow on rooms stays at zero for thousands of steps.
OWN = {
    "pretrain": {"optimizer.learning_rate": 1e-3},
    "flow": {
        "optimizer.learning_rate": 4e-4,
        "task.unit": 1,
        "task.frame_gap": 10,  # Every rendered pair, however little it overlaps.
        "task.color.recolor": False,
        "task.augment.jolt_chance": 1,
    },
    "depth": {"optimizer.learning_rate": 4e-4, "model.head.kind": "linear"},
}


def croco_jax(core, *arguments):
    pinned = ["taskset", "--cpu-list", str(core)] if core is not None else []
    command = [*pinned, sys.executable, "-m", "croco_jax", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)}\n{done.stderr}")
    return json.loads(done.stdout)


class Study:
    def __init__(self, out, size):
        self.out, self.size = out, SIZES[size]
        self.cores = queue.SimpleQueue()  # Small models go faster on a core each.
        for core in [None] if size == "gpu" else sorted(os.sched_getaffinity(0)):
            self.cores.put(core)

    def make_pairs(self):
        flags = [f"rooms:{self.size['rooms']}", f"--size={self.size['stored']}", "--max_pairs=40"]
        for method in ("mined", "transformed"):
            where = f"--out={self.out / 'pairs' / method}", f"--method={method}"
            croco_jax(None, "pairs", *flags, "--min_overlap=0.75", "--spread=0.1", *where)

    def train(self, core, name, workdir, changes):
        size = self.size
        keys = {"data.batch_size": size["batch"], "eval_every": 10**6, "checkpoint_every": 2500}
        keys |= {"task.image_size": (size["side"],) * 2, "model.patch_size": size["patch"]}
        for stack in ("encoder", "decoder")[: 1 if name == "depth" else 2]:
            names = (f"model.{stack}.{key}" for key in ("width", "depth", "heads"))
            keys |= zip(names, size[stack], strict=True)
        flags = [f"--config.{key}={value}" for key, value in (keys | OWN[name] | changes).items()]
        croco_jax(core, "train", f"--config={name}/tiny", f"--workdir={workdir}", *flags)

    def cell(self, core, start, seed):
        changes, side = STARTS[start][0], self.size["side"]
        folder = self.out / "runs" / f"{start.replace(',', '').replace(' ', '_')}-{seed}"
        if (folder / "scores.json").exists():
            return files.read_json(folder / "scores.json")
        pretraining, *fine_tuning = self.size["steps"]
        common, scores = {"seed": seed}, {}
        if changes is not None:
            pairs = self.out / "pairs" / ("transformed" if "2D" in start else "mined")
            cost = 2.4 if "relative" in start else 1  # Of a step, by its paper.
            own = {"data.path": pairs, "steps": math.ceil(pretraining / cost)}
            self.train(core, "pretrain", folder / "pretrain", common | own | changes)
            common["init_from"] = folder / "pretrain"
        for (task, (metric, _)), steps in zip(TASKS.items(), fine_tuning, strict=True):
            own = {"data.path": LABELLED, "steps": steps, "task.short_side": side}
            if task == "flow":
                own["model.start_matching"] = "start_matching" in start
                own["model.decoder.kind"] = "cat" if start == "CatBlock" else "cross"
            elif "start_matching" in start:  # Depth has no decoder.
                continue
            self.train(core, task, folder / task, common | own)
            result = croco_jax(core, "evaluate", folder / task, f"--data={self.size['unseen']}")
            scores[task] = result[metric]
        files.write_json(folder / "scores.json", scores)
        print(start, seed, scores, file=sys.stderr)
        return scores

    def on_a_free_core(self, cell):
        core = self.cores.get()
        try:
            return self.cell(core, *cell)
        finally:
            self.cores.put(core)

    def run(self):
        self.make_pairs()
        cells = [(start, seed) for seed in range(self.size["seeds"]) for start in STARTS]
        with concurrent.futures.ThreadPoolExecutor(self.cores.qsize()) as pool:
            found = list(zip(cells, pool.map(self.on_a_free_core, cells), strict=True))
        return {
            start: {
                task: [s[task] for (own, _), s in found if own == start and task in s]
                for task in TASKS
            }
            for start in STARTS
        }


def table(results):
    def cell(values):
        return f"{np.mean(values):.3g} ({min(values):.3g} to {max(values):.3g})" if values else ""

    rows = [
        [
            "Start",
            *(f"{task}: {label}" for task, (_, label) in TASKS.items()),
            "Paper: NYUv2 delta1",
        ]
    ]
    rows.append(["---"] * len(rows[0]))
    for start, scores in results.items():
        rows.append([start, *map(cell, scores.values()), str(STARTS[start][1] or "")])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(results, path):
    figure = matplotlib.figure.Figure(figsize=(11, 3.5), layout="constrained")
    *ours, paper = figure.subplots(1, 3, sharey=True)
    for axes, (task, (_, label)) in zip(ours, TASKS.items(), strict=True):
        for start, scores in results.items():
            axes.plot(scores[task], [start] * len(scores[task]), "o", color="tab:blue", alpha=0.6)
        axes.set(title=f"Here: {task}, a dot a seed", xlabel=f"{label} (less is better)")
    known = {start: delta for start, (_, delta) in STARTS.items() if delta}
    paper.plot(100 - np.array(list(known.values())), list(known), "s", color="0.4")
    paper.set(title="The paper: NYUv2 depth", xlabel="100 - delta1 (less is better)")
    paper.invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", choices=SIZES, default="cpu")
    flags = parser.parse_args()
    out = flags.out / flags.size
    results = Study(out, flags.size).run()
    files.write_json(out / "evidence.json", results)
    files.write_atomically(out / "evidence.md", table(results))
    plot(results, out / "evidence.png")
    print(table(results))


if __name__ == "__main__":
    main()
