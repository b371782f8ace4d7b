"""Fit a mixture to handwritten digits, then score, sample and complete images.

The digits come with scikit-learn. They are by E. Alpaydin and C. Kaynak, from the UCI repository.
"""

import numpy as np
from sklearn.datasets import load_digits

import lrdgauss as lg


def print_images(images):
    """Print 8 × 8 images side by side."""
    shades = np.array(["  ", "..", "::", "++", "##"])[np.digitize(images, [3, 6, 9, 12])]
    for lines in shades.reshape(-1, 8, 8).swapaxes(0, 1):
        print(" ".join("".join(line) for line in lines).rstrip())


def main():
    rng = np.random.default_rng(0)
    images = rng.permutation(load_digits().data)
    train, test = images[:1400], images[1400:]

    model = lg.FactorEM(10, rank=6, random_state=0).fit(train).mixture_
    print(f"Fitted {model} to {len(train)} images")

    score = model.logpdf(test).mean()
    print(f"Log-likelihood of {len(test)} held-out images: {score:.1f} nats per sample")

    print("New images:")
    print_images(model.sample(4, rng=rng))

    upper, lower = slice(0, 32), slice(32, 64)
    predicted = model.condition(upper, test[:, upper]).mean
    error = np.sqrt(np.mean((predicted - test[:, lower]) ** 2))
    baseline = np.sqrt(np.mean((train[:, lower].mean(axis=0) - test[:, lower]) ** 2))
    print("Root-mean-square error in the lower half of the held-out images, in grey levels:")
    print(f"  predicted from the upper half: {error:.2f}")
    print(f"  predicted by the mean image: {baseline:.2f}")


if __name__ == "__main__":
    main()
