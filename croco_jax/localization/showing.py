"""The picture of one pair: the user's choice, or else the weakest that was measured."""

from collections.abc import Sequence

from croco_jax import files
from croco_jax.data.scene import Scene
from croco_jax.formats import images, sheets
from croco_jax.localization import outputs, plots
from croco_jax.localization.graph import Graph
from croco_jax.matching.effort import Linker
from croco_jax.matching.pictures import Picture


def pictures_of_a_pair(
    scene: Scene,
    pictures: Sequence[Picture],
    graph: Graph,
    linker: Linker,
    chosen: Sequence[int],
) -> dict[str, bytes]:
    measured = [pair for pair in scene.consecutive() if pair in graph]
    weakest = min(measured, key=lambda pair: graph[pair].inliers, default=(0, 1))
    pair = (min(chosen), max(chosen)) if chosen else weakest
    (first, second), names = (
        (pictures[n] for n in pair),
        [files.printable(scene.views[n].name) for n in pair],
    )
    if pair in graph:
        points, remark = graph[pair].points(), ""
    else:
        link = linker.link(first, second)
        points, remark = link.points, ", not used"
    caption = f"{names[0]} and {names[1]}: {len(points)} inliers{remark}"
    made = {outputs.MATCHES: plots.matches(first, second, points, caption)}
    if chosen and (warper := getattr(linker.matcher, "warper", None)):
        there, back = warper(first, second)
        rows = [
            [first.read(), plots.warped(first, second, there)],
            [second.read(), plots.warped(second, first, back)],
        ]
        sheet = sheets.grid(rows, [[name, "the other, warped onto it"] for name in names])
        made[outputs.WARP] = images.encode_png(sheet)
    return made
