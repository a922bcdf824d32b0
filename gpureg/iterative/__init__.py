"""`fit_sgd`, `fit_gd` and `loss_and_grad`."""
