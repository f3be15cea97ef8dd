"""Selectors: the ways to choose rows and columns."""

from jaxcur.select.lu import LU
from jaxcur.select.pivoting import QR, Greedy, Osinsky
from jaxcur.select.ridge_greedy import RidgeGreedy
from jaxcur.select.selector import Selector

METHODS: dict[str, Selector] = {
    "fast": LU(),
    "auto": RidgeGreedy(),
    "best": RidgeGreedy(width=4, swap_sweeps=3),
    "lu": LU(),
    "qr": QR(),
    "greedy": Greedy(),
    "osinsky": Osinsky(),
    "ridge_greedy": RidgeGreedy(),
}

__all__ = ["LU", "METHODS", "QR", "Greedy", "Osinsky", "RidgeGreedy", "Selector"]
