"""AdaPAC's prototype bank: k-means within each class, on unit-length source features."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score

from edge_adapt.archive import Arrays

MOST_CLUSTERS = 8
MOST_PROTOTYPES = 2048
MEMBERS_PER_CLUSTER = 10
LEAST_SILHOUETTE = 0.05
TEMPERATURE_PER_GAP = 0.6
"""The prototype loss's mean temperature, as a share of the cosine distance between classes."""


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def cluster(z: np.ndarray, most: int) -> np.ndarray:
    """Assign each row to a cluster, using the number of clusters with the best silhouette, or one."""
    most = min(most, len(np.unique(z, axis=0)) // MEMBERS_PER_CLUSTER)
    best, assignment = LEAST_SILHOUETTE, np.zeros(len(z), int)
    for count in range(2, most + 1):
        candidate = KMeans(count, n_init=2, random_state=0).fit_predict(z)
        if np.bincount(candidate).min() >= 3 and (score := silhouette_score(z, candidate)) > best:
            best, assignment = score, candidate
    return assignment


def build_bank(features: np.ndarray, labels: np.ndarray, classes: int) -> Arrays:
    """Return `prototypes` (classes, slots, d) and each cluster's size, variance, width and temperature.

    Variance is the members' mean squared distance from their centre, and width their mean distance.
    A cluster too small to measure them takes the average of the rest.
    """
    z = unit(features)
    most = max(1, min(MOST_CLUSTERS, MOST_PROTOTYPES // classes))
    assignments = [cluster(z[labels == label], most) for label in range(classes)]
    shape = (classes, max(assignment.max() for assignment in assignments) + 1)
    prototypes, size, variance, width = np.zeros((*shape, z.shape[1])), *np.zeros((3, *shape))
    for label, assignment in enumerate(assignments):
        for slot in range(assignment.max() + 1):
            members = z[labels == label][assignment == slot]
            distances = np.linalg.norm(members - members.mean(0), axis=1)
            prototypes[label, slot], size[label, slot] = unit(members.mean(0)), len(members)
            variance[label, slot], width[label, slot] = (distances**2).mean(), distances.mean()

    means = unit(prototypes.sum(1))
    gap = max(1 - ((means.sum(0) ** 2).sum() - classes) / (classes * (classes - 1)), 1e-3)
    measured = (size >= 3) & (width > 1e-4)
    variance[~measured] = variance[measured].mean() if measured.any() else gap / 3
    width[~measured] = width[measured].mean() if measured.any() else (gap / 3) ** 0.5
    temperature = TEMPERATURE_PER_GAP * gap * np.clip(width / np.average(width, weights=size), 0.8, 1.25)
    columns = {"size": size, "variance": variance, "width": width, "temperature": temperature}
    bank = {"prototypes": prototypes} | {f"cluster_{name}": value for name, value in columns.items()}
    return {name: value.astype(np.float32) for name, value in bank.items()}
