"""A seeded plaza where people walk among pillars, and the cameras that view it. Units are metres and seconds."""

import numpy as np

PILLAR_WIDTH = 0.7
PILLAR_HEIGHT = 3.2
_RESPAWN_SECONDS = 2.0  # between one person's exit and the next person's entry

# Indices into a person's attributes, which are uniform in [0, 1).
_ENTRY_ANGLE = 0
_EXIT_ANGLE = 1
_SWAY_FREQUENCY = 2
_SWAY_PHASE = 3
_HEIGHT = 4
SHIRT_COLOUR = slice(5, 8)
TROUSERS_COLOUR = slice(8, 11)
SKIN_TONE = 11
_ATTRIBUTE_COUNT = 12


class World:
    """Positions are a function of time, so frames are independent of each other and a live camera never ends."""

    def __init__(self, seed: int, person_count: int, pillar_count: int = 3) -> None:
        self._seed = seed
        self._person_count = person_count
        self.radius = 1.5 * np.sqrt(max(person_count, 12)) + 2
        rng = np.random.default_rng([seed, 0])
        self._crossing_seconds = 2 * self.radius / rng.uniform(0.9, 1.5, person_count)
        self._phase_seconds = rng.uniform(0, 1, person_count) * self._crossing_seconds
        angles = rng.uniform(0, 2 * np.pi) + np.arange(pillar_count) * 2 * np.pi / max(pillar_count, 1)
        self.pillar_positions = 0.45 * self.radius * np.column_stack([np.cos(angles), np.sin(angles)])
        self._attribute_cache: dict[int, np.ndarray] = {}

    def get_attributes(self, person_id: int) -> np.ndarray:
        """The random numbers that determine a person's route, height and colours."""
        if person_id not in self._attribute_cache:
            if len(self._attribute_cache) > 4 * self._person_count:
                self._attribute_cache.clear()
            rng = np.random.default_rng([self._seed, 1, person_id])
            self._attribute_cache[person_id] = rng.random(_ATTRIBUTE_COUNT)
        return self._attribute_cache[person_id]

    def get_people(self, time: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The (n,) IDs of the people who are present, their (n, 2) positions and their (n,) heights."""
        generation, walked_seconds = np.divmod(time + self._phase_seconds, self._crossing_seconds + _RESPAWN_SECONDS)
        present = np.flatnonzero(walked_seconds < self._crossing_seconds)
        ids = (1 + present + self._person_count * generation[present]).astype(np.int64)
        attributes = np.array([self.get_attributes(person_id) for person_id in ids.tolist()])
        attributes = attributes.reshape(-1, _ATTRIBUTE_COUNT).T
        progress = walked_seconds[present] / self._crossing_seconds[present]
        # Points are complex numbers, x + iy.
        entry_point = np.exp(2j * np.pi * attributes[_ENTRY_ANGLE])
        exit_point = -entry_point * np.exp(1.6j * (attributes[_EXIT_ANGLE] - 0.5))
        sway_angle = np.pi * progress * (1 + 2 * attributes[_SWAY_FREQUENCY]) + 6 * attributes[_SWAY_PHASE]
        sway = 0.6j * entry_point * np.sin(sway_angle)
        position = self.radius * (entry_point + progress * (exit_point - entry_point)) + sway
        return ids, np.column_stack([position.real, position.imag]), 1.55 + 0.35 * attributes[_HEIGHT]


class View:
    """A level pinhole camera on a mast outside the plaza. `view_index` selects its angle around the plaza."""

    def __init__(self, world: World, view_index: int, width: int, height: int) -> None:
        angle = 2.4 * view_index
        mast_height = 0.62 * world.radius
        horizon_y = -0.12 * height
        depth_row = np.array([-np.cos(angle), -np.sin(angle), 2 * world.radius])
        lateral_row = np.array([-np.sin(angle), np.cos(angle), 0])
        self._focal_length = 1.05 * width
        self._projection = np.array([
            self._focal_length * lateral_row + width / 2 * depth_row,
            self._focal_length * np.array([0, 0, mast_height]) + horizon_y * depth_row,
            depth_row,
        ])  # fmt: skip
        self.homography = np.linalg.inv(self._projection)

    def project_boxes(
        self, positions: np.ndarray, widths: np.ndarray | float, heights: np.ndarray | float
    ) -> np.ndarray:
        """Project upright rectangles at (n, 2) ground positions to (n, 4) boxes: x1, y1, x2, y2 in pixels."""
        x, y, depth = self._projection @ np.column_stack([positions, np.ones(len(positions))]).T
        x, y = x / depth, y / depth
        scale = self._focal_length / depth
        return np.column_stack([x - scale * widths / 2, y - scale * heights, x + scale * widths / 2, y])
