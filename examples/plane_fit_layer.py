"""Train a network through a fit: it learns which points of a noisy patch to trust.

Each patch of a surface scan holds points on a plane, and outliers from something in front of it.
A weighted plane fit gives the patch's normal. The network is told only the true normals, never which
points are outliers.
"""

import torch
from torch import Tensor, nn

import gpureg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normals(slopes: Tensor) -> Tensor:
    """(patches, 3): the unit normals of planes with `slopes` (patches, 2)."""
    return nn.functional.normalize(nn.functional.pad(-slopes, (0, 1), value=1.0), dim=1)


def scan(n_patches: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Positions (patches, 32, 2), heights (patches, 32) and true normals (patches, 3)."""
    positions, heights, planes = gpureg.make_regressions(
        n_patches, 32, 2, noise=0.02, seed=seed, device=DEVICE
    )
    is_outlier = torch.rand_like(heights) < 0.2
    return positions, heights + is_outlier * (1 + 2 * torch.rand_like(heights)), normals(planes[:, 1:])


class PlaneFit(nn.Module):
    """Fits a plane, weights each point by its residual, and fits again."""

    def __init__(self) -> None:
        super().__init__()
        self.trust = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid())

    def forward(self, positions: Tensor, heights: Tensor) -> Tensor:
        fit = gpureg.fit(positions, heights)
        for _ in range(2):
            weights = self.trust(fit.residuals(positions, heights)[..., None])[..., 0]
            fit = gpureg.fit(positions, heights, weights=weights)
        return normals(fit.coef)


def mean_degrees(found: Tensor, truth: Tensor) -> float:
    return float((2 * ((found - truth).norm(dim=1) / 2).asin()).rad2deg().mean())


def main() -> None:
    torch.manual_seed(0)
    model = PlaneFit().to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(100):
        positions, heights, truth = scan(128, seed=step)
        loss = (model(positions, heights) - truth).norm(dim=1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    positions, heights, truth = scan(10_000, seed=1000)
    with torch.no_grad():
        plain = mean_degrees(normals(gpureg.fit(positions, heights).coef), truth)
        learned = mean_degrees(model(positions, heights), truth)
    print(f"Error of the normals: {plain:.2f}° unweighted, {learned:.2f}° with learned weights")
    assert learned < plain / 4


if __name__ == "__main__":
    main()
