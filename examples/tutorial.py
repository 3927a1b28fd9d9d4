"""FID, from one dimension to Inception. Run `make demo` first to reuse its work.

.venv/bin/python examples/tutorial.py
"""

import argparse
from pathlib import Path

import digits
import numpy as np
from matplotlib.figure import Figure

import fidfleet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--samples", type=int, default=512)
parser.add_argument("--steps", type=int, default=digits.STEPS)
options = parser.parse_args()
folder = Path(".demo")
digits.prepare(folder, options.steps)

# 1. Between two normal distributions on a line, the distance is (μ₁ − μ₂)² + (σ₁ − σ₂)². It
#    grows when the centres part, and also when one is wider. The function takes variances.
print(f"N(0, 1) to N(3, 1): {fidfleet.frechet_distance(0, 1, 3, 1):.3f}")
print(f"N(0, 1) to N(0, 9): {fidfleet.frechet_distance(0, 1, 0, 9):.3f}")

# 2. With more dimensions, the way that they vary together counts too. These two have one
#    centre, and are 4 − 2√3 apart because the second is stretched along a diagonal.
covariances = {"round": np.eye(2), "stretched": np.array([[2, -1], [-1, 2]])}
distance = fidfleet.frechet_distance([0, 0], covariances["round"], [0, 0], covariances["stretched"])
print(f"Round to stretched: {distance:.3f}")
figure = Figure((5, 5), layout="constrained")
axes, random = figure.subplots(), np.random.default_rng(0)
for name, covariance in covariances.items():
    axes.scatter(
        *random.multivariate_normal([0, 0], covariance, 1000).T, s=6, alpha=0.5, label=name
    )
axes.set(aspect="equal", title=f"Fréchet distance {distance:.3f}")
axes.legend()
figure.savefig(folder / "gaussians.png")

# 3. Pixels are far from normal, so FID first turns each image into Inception's 2,048 features,
#    fits a Gaussian to each set, and takes the same distance.
early, late = (
    fidfleet.score(
        generator="dcgan",
        checkpoint=folder / checkpoint,
        n=options.samples,
        reference=folder / "digits.npy",
        reference_count=options.samples,
        protocol="torchvision",
        store=folder / "store",
    )
    for checkpoint in ("early.pt", "late.pt")
)
fake, real = fidfleet.features(late, store=folder / "store")
by_hand = fidfleet.frechet_distance(fake.mean(0), np.cov(fake.T), real.mean(0), np.cov(real.T))
print(f"Features of shape {fake.shape}: {by_hand:.2f} by hand, {late.fid:.2f} from fidfleet.score")
fidfleet.figures(late, store=folder / "store")["pairs"].savefig(folder / "features.png")

# 4. A score depends on which samples happened to be drawn. `compare` says whether a difference
#    is more than that. Both jobs used the same noise, so it can compare sample by sample.
found = fidfleet.compare(early, late, store=folder / "store")
print(f"Early: {found.a.fid}\nLate:  {found.b.fid}")
print("Better:", {"a": "early", "b": "late", "tie": "too close to tell"}[found.verdict])
print(f"The plots are {folder / 'gaussians.png'} and {folder / 'features.png'}.")
