"""Predict the lower half of a digit from its upper half, with the uncertainty of each pixel.

The digits come with scikit-learn. They are by E. Alpaydin and C. Kaynak, from the UCI repository.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import lrdgauss as lg


def main():
    rng = np.random.default_rng(0)
    digits = load_digits()
    order = rng.permutation(len(digits.data))
    images = digits.data[order]
    train, test, labels = images[:1400], images[1400:], digits.target[order[1400:]]

    model = lg.FactorEM(20, rank=5, random_state=0).fit(train).mixture_
    upper, lower = test[:, :32], test[:, 32:]
    conditional = model.condition(range(32), upper)  # one mixture for each held-out image
    std = np.sqrt(conditional.variance)
    print(f"Root-mean-square error: {np.sqrt(np.mean((conditional.mean - lower) ** 2)):.2f}")
    is_covered = np.abs(conditional.mean - lower) < 2 * std
    print(f"Fraction of pixels within two standard deviations: {is_covered.mean():.2f}")

    panels = {
        "given": (upper, np.nan * lower, "gray_r"),
        "predicted": (upper, conditional.mean, "gray_r"),
        "uncertainty": (np.nan * upper, 2.5 * std, "Oranges"),
        "one draw": (upper, conditional.sample(rng=rng), "gray_r"),
        "truth": (upper, lower, "gray_r"),
    }
    image_indices = [np.argmax(labels == digit) for digit in range(10)]  # the first of each digit
    figure, grid = plt.subplots(
        len(panels), len(image_indices), figsize=(9, 4.1), layout="constrained"
    )
    for axes, (name, (top, bottom, colormap)) in zip(grid, panels.items(), strict=True):
        for ax, image in zip(axes, np.hstack([top, bottom])[image_indices], strict=True):
            ax.imshow(image.reshape(8, 8), cmap=colormap, vmin=0, vmax=16)
            ax.set(xticks=[], yticks=[], facecolor="#dbe7f3")
            ax.spines[:].set_color("0.8")
        axes[0].set_ylabel(name, rotation=0, ha="right", va="center")
    figure.savefig("inpainting.png", dpi=100)
    print("Wrote inpainting.png")


if __name__ == "__main__":
    main()
