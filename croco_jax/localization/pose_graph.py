"""A pose graph over similarities, which puts reconstructions of unrelated scales into one frame.

Its nodes are reconstructions. A link says that a camera has one pose in one of them, and another in
the other. A spanning forest of the most trusted links places the nodes. Every other link closes a
loop: it is dropped if drift along that loop cannot explain its error, and otherwise corrects it.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid
from croco_jax.localization.reconstruction import Reconstruction

# The standard deviations of a link: of its rotation in radians, of its position as a fraction of
# the scene's depth, and of the logarithm of a measured and of an assumed scale.
_ROTATION, _POSITION, _MEASURED_SCALE, _ASSUMED_SCALE = 0.005, 0.005, 0.01, 0.15
# In standard deviations: the error of a loop before it is closed, and that of its link afterwards.
# A hand-held camera's windows drift by up to 4.
_MAX_DRIFT, _MAX_RESIDUAL = 7.0, 5.0
_PLAIN_STEPS, _ROBUST_STEPS = 2, 8


class Link(NamedTuple):
    """One camera, as posed in two nodes.

    Attributes:
        first: The index of one node.
        second: The index of the other.
        cam_from_first: The camera's pose in the first node.
        cam_from_second: Its pose in the second.
        ratio: A length in the first node, divided by the same length in the second.
        measured: Whether common points gave that ratio. Otherwise it is a guess.
        depth: The distance of the scene from the camera, in the first node.
    """

    first: int
    second: int
    cam_from_first: rigid.Pose
    cam_from_second: rigid.Pose
    ratio: float
    measured: bool
    depth: float

    def reversed(self) -> "Link":
        """Returns the same link, from the second node to the first."""
        nodes, poses = (self.second, self.first), (self.cam_from_second, self.cam_from_first)
        return Link(*nodes, *poses, 1 / self.ratio, self.measured, self.depth / self.ratio)


class Solution(NamedTuple):
    """The similarity of each node, which scales its lengths and then moves it into the world.

    Attributes:
        scales: The [n] factors.
        world_from_node: The [n, 4, 4] rigid motions.
        links: The links that were not dropped.
    """

    scales: np.ndarray
    world_from_node: rigid.Pose
    links: list[Link]

    def place(self, node: int, cam_from_node: rigid.Pose) -> rigid.Pose:
        """Returns the `cam_from_world` of a camera in a node."""
        scaled = rigid.pose(cam_from_node[:3, :3], self.scales[node] * cam_from_node[:3, 3])
        return scaled @ np.linalg.inv(self.world_from_node[node])

    def placed(self, node: int, own: Reconstruction) -> Reconstruction:
        """Returns a node's `own` reconstruction in the frame and scale of the world."""
        poses = {frame: self.place(node, pose) for frame, pose in own.cam_from_world.items()}
        return own.moved(poses, self.scales[node])


def components(count: int, links: Iterable[Link]) -> list[list[int]]:
    """Returns the connected components of `count` nodes, in the order of their lowest nodes."""
    sets = DisjointSet(range(count))
    for link in links:
        sets.merge(link.first, link.second)
    return sorted(map(sorted, sets.subsets()))


def solve(count: int, links: Sequence[Link]) -> Solution:
    """Places `count` nodes by their `links`, which are listed from the most trusted to the least.

    The lowest node of each connected component keeps its frame and scale.
    """
    sets, tree, closing = DisjointSet(range(count)), list[Link](), list[Link]()
    for link in links:
        (tree if sets.merge(link.first, link.second) else closing).append(link)
    solution, paths = _place_along(count, tree)
    closing = [link for link in closing if _is_drift(link, solution, paths)]
    if not closing:
        return solution
    solution = solution._replace(links=tree + closing)
    roots = [node for node in range(count) if node not in paths]
    weights = np.ones(len(solution.links))
    for step in range(_PLAIN_STEPS + _ROBUST_STEPS):
        residuals, jacobian = _linearize(solution)
        errors = np.linalg.norm(residuals, axis=-1) / _MAX_RESIDUAL
        if step >= _PLAIN_STEPS:  # Geman-McClure's loss lets most closures outvote a false one.
            weights[len(tree) :] = (1 + errors[len(tree) :] ** 2) ** -2
        solution = _gauss_newton_step(solution, residuals, jacobian, weights, roots)
    agreeing = [link for link, error in zip(closing, errors[len(tree) :], strict=True) if error < 1]
    return solution._replace(links=tree + agreeing)


class _Joint(NamedTuple):
    """How a node hangs on its parent: its level in the tree, the link, and the link's position."""

    level: int
    link: Link
    position: np.ndarray


def _place_along(count: int, tree: list[Link]) -> tuple[Solution, dict[int, _Joint]]:
    """Chains the links of a forest, and returns the joint of each node that is not a root."""
    solution = Solution(np.ones(count), np.tile(np.eye(4), (count, 1, 1)), tree)
    leaving, joints, placed = collections.defaultdict(list), {}, set()
    for link in tree:
        leaving[link.first].append(link)
        leaving[link.second].append(link.reversed())
    for root in range(count):
        stack = [] if root in placed else [(root, 1)]
        while stack:
            parent, level = stack.pop()
            placed.add(parent)
            for link in leaving[parent]:
                if (child := link.second) not in placed:
                    world_from_cam = np.linalg.inv(solution.place(parent, link.cam_from_first))
                    solution.scales[child] = solution.scales[parent] * link.ratio
                    cam_from_child = solution.place(child, link.cam_from_second)
                    solution.world_from_node[child] = world_from_cam @ cam_from_child
                    joints[child] = _Joint(level, link, world_from_cam[:3, 3])
                    stack.append((child, level + 1))
    return solution, joints


def _scale_deviation(link: Link) -> float:
    return _MEASURED_SCALE if link.measured else _ASSUMED_SCALE


def _is_drift(link: Link, solution: Solution, joints: dict[int, _Joint]) -> bool:
    """Tells whether the errors of the joints along a loop could add up to that of its `link`."""
    in_first = solution.place(link.first, link.cam_from_first)
    distance, degrees = rigid.distance_and_angle(
        in_first, solution.place(link.second, link.cam_from_second)
    )
    log_scale = np.log(solution.scales[link.first] * link.ratio / solution.scales[link.second])
    position = np.linalg.inv(in_first)[:3, 3]
    path, ends = [_Joint(0, link, position)], [link.first, link.second]
    while ends[0] != ends[1]:
        ends.sort(key=lambda node: joints[node].level if node in joints else 0)
        path.append(joints[ends[1]])
        ends[1] = path[-1].link.first
    scales = np.array([_scale_deviation(joint.link) for joint in path])
    depths = np.array([joint.link.depth * solution.scales[joint.link.first] for joint in path])
    # An error of rotation or scale at a joint moves the camera in proportion to their distance.
    levers = np.linalg.norm([joint.position - position for joint in path], axis=-1)
    positions = np.hypot(_POSITION * depths, np.hypot(_ROTATION, scales) * levers)
    return bool(
        np.radians(degrees) < _MAX_DRIFT * _ROTATION * np.sqrt(len(path))
        and abs(log_scale) < _MAX_DRIFT * np.linalg.norm(scales)
        and distance < _MAX_DRIFT * np.linalg.norm(positions)
    )


def _linearize(solution: Solution) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """Returns the links' [m, 7] residuals in standard deviations, and their Jacobian.

    A residual, like the update of a node, has a rotation vector, a translation and a log scale.
    """
    links, scales = solution.links, solution.scales
    nodes = np.array([(link.first, link.second) for link in links])
    node_from_cam = np.linalg.inv([(link.cam_from_first, link.cam_from_second) for link in links])
    node_from_cam[..., :3, 3] *= scales[nodes][..., None]
    world_from_cam = solution.world_from_node[nodes] @ node_from_cam
    rotations, centres = world_from_cam[..., :3, :3], world_from_cam[..., :3, 3]
    residuals = np.column_stack(
        [
            Rotation.from_matrix(rotations[:, 0] @ rotations[:, 1].mT).as_rotvec(),
            centres[:, 0] - centres[:, 1],
            np.log(scales[nodes[:, 0]] / scales[nodes[:, 1]] * [link.ratio for link in links]),
        ]
    )
    deviations = np.full((len(links), 7), _ROTATION)
    deviations[:, 3:6] = [[_POSITION * link.depth * scales[link.first]] for link in links]
    deviations[:, 6] = [_scale_deviation(link) for link in links]

    arms = centres - solution.world_from_node[nodes][..., :3, 3]
    blocks = np.tile(np.eye(7), (len(links), 2, 1, 1))
    blocks[..., 3:6, :3], blocks[..., 3:6, 6] = np.cross(arms[..., None, :], np.eye(3)), arms
    blocks[:, 1] *= -1
    blocks /= deviations[:, None, :, None]
    layout = blocks.reshape(-1, 7, 7), nodes.ravel(), 2 * np.arange(len(links) + 1)
    jacobian = scipy.sparse.bsr_array(layout, shape=(residuals.size, 7 * len(scales)))
    return residuals / deviations, jacobian.tocsr()


def _gauss_newton_step(
    solution: Solution,
    residuals: np.ndarray,
    jacobian: scipy.sparse.csr_array,
    weights: np.ndarray,
    roots: Sequence[int],
) -> Solution:
    """Returns the solution after one weighted step, in which the `roots` stay as they are."""
    free = np.ones((len(solution.scales), 7), bool)
    free[roots] = False
    jacobian = jacobian[:, np.flatnonzero(free)]
    weighted = jacobian.multiply(weights.repeat(7)[:, None]).T
    update = np.zeros(free.shape)
    normal = scipy.sparse.csc_matrix(weighted @ jacobian)
    update[free] = scipy.sparse.linalg.spsolve(normal, -weighted @ residuals.ravel())
    old = solution.world_from_node
    rotations = Rotation.from_rotvec(update[:, :3]).as_matrix() @ old[:, :3, :3]
    moved = rigid.pose(rotations, old[:, :3, 3] + update[:, 3:6])
    return Solution(solution.scales * np.exp(update[:, 6]), moved, solution.links)
