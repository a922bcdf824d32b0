"""The Triton back end."""

NAME = "triton"

__all__ = [
    "NAME",
]
