"""The inner loops, once in Triton (`cuda`) and once in Numba (`cpu`), and the records they share.

Both back ends export the same functions from files of the same names. They take plain tensors on
their own device and import nothing from the rest of gpureg.
"""
