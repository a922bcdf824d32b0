"""Moments, solutions, repair and covariances: written once in torch, on top of either back end."""
