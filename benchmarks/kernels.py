"""Time the ring matrix-product kernels, for the thresholds in mpc/backends/kernels.py."""

import importlib
import timeit

import numpy as np


def main():
    load = timeit.timeit(lambda: importlib.import_module("mpc.backends.winograd"), number=1)
    gram = importlib.import_module("mpc.backends.winograd").compute_gram
    print(f"Loading it takes {load:.2f} s.\n")
    print("| Result | NumPy, ns a multiply-add | Compiled, ns |\n|---|--:|--:|")
    rng = np.random.default_rng(0)
    for width in (4, 10, 50, 300, 1000):
        a, b = (rng.integers(0, 2**64, (n, 1024), np.uint64) for n in (width // 2, width))
        ways = lambda a=a, b=b: np.einsum("pr,qr->pq", a, b), lambda a=a, b=b: gram(a, b)
        plain, fast = (min(timeit.repeat(f, number=1)) * 1e9 / (len(a) * b.size) for f in ways)
        print(f"| {len(a)} x {width} | {plain:.2f} | {fast:.2f} |")


if __name__ == "__main__":
    main()
