"""Synthetic embeddings whose true identities are known."""

import numpy as np

from trackcore.vision.embeddings import quantize_embeddings


class Population:
    """An embedding is a common vector plus the person's, the camera's, a pose and noise. The arguments are their norms.

    The pose varies in four directions only, so a learned metric can ignore it and a plain cosine cannot.
    """

    def __init__(self, person=0.3, camera=0.1, pose=0.3, noise=0.15, scale=1.0, length=64):
        self._norms = {"person": person * scale, "camera": camera * scale, "pose": pose * scale, "noise": noise * scale}
        self._length = length
        self._random = np.random.default_rng(0)
        self._common = self._draw_vector()
        self._poses = np.stack([self._draw_vector() for _ in range(4)]) / 2
        self._vectors = {}

    def _draw_vector(self):
        return self._random.normal(size=self._length) / np.sqrt(self._length)

    def draw_embedding(self, person, camera):
        vector = self._common + self._norms["noise"] * self._draw_vector()
        vector += self._norms["pose"] * self._random.normal(size=4) @ self._poses
        for key in (("person", person), ("camera", camera)):
            vector += self._norms[key[0]] * self._vectors.setdefault(key, self._draw_vector())
        return quantize_embeddings(vector[None]).tobytes()
