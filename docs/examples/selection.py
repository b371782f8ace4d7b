"""Select the number of components and the rank automatically, and plot the held-out scores.

The digits come with scikit-learn. They are by E. Alpaydin and C. Kaynak, from the UCI repository.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

import lrdgauss as lg
from lrdgauss import plot


def main():
    fitted = lg.FactorEM("auto", "auto", random_state=0).fit(load_digits().data[:600])
    print(f"Components: {fitted.n_components_}")
    print(f"Rank: {fitted.rank_}")
    print(f"Shrinkage toward the {fitted.shrinkage_target_} target: {fitted.shrinkage_:.2g}")

    figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for ax, option in zip(axes, ["n_components", "rank"], strict=True):
        plot.selection(fitted, option, ax=ax)
    figure.savefig("selection.png", dpi=90)
    print("Wrote selection.png")


if __name__ == "__main__":
    main()
