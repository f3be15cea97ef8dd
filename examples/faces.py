"""Place 30 sensors among the 625 pixels of a face, and rebuild unseen faces from them.

The crops from Labeled Faces in the Wild (Huang et al., 2007) ship with scikit-image.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import lfw_subset

import jaxcur

SENSORS = 30

faces = lfw_subset()[:100].reshape(100, -1)
faces = np.concatenate([faces, faces.reshape(-1, 25, 25)[..., ::-1].reshape(100, -1)])  # mirrored
known, unseen = np.delete(faces, np.s_[::5], axis=0), faces[::5]
mean = known.mean(axis=0)


def rebuilt(pixels):
    weights = np.linalg.lstsq((known - mean)[:, pixels], known - mean)[0]
    return mean + (unseen - mean)[:, pixels] @ weights


def error(pixels):
    return np.linalg.norm(rebuilt(pixels) - unseen) / np.linalg.norm(unseen - mean)


chosen = np.asarray(jaxcur.select_columns(known - mean, SENSORS, method="best").indices)
draws = [np.random.default_rng(seed).choice(625, SENSORS, replace=False) for seed in range(20)]
print(f"Error on unseen faces: {error(chosen):.3f}")
print(f"With random sensors:   {np.median([error(pixels) for pixels in draws]):.3f}")

_, axes = plt.subplots(2, 6, figsize=(9, 3.2), layout="constrained")
for row, name, images in zip(axes, ["sensors", "rebuilt"], [unseen, rebuilt(chosen)], strict=True):
    for ax, image in zip(row, images, strict=False):
        ax.imshow(image.reshape(25, 25), cmap="gray", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[])
    row[0].set_ylabel(name)
for ax in axes[0]:
    ax.scatter(chosen % 25, chosen // 25, s=8, color="C1")
plt.savefig("faces.png", dpi=110)
