"""How a matrix is read. Everything above this layer sees only an `Operator`."""

from jaxcur.operators.dense import Dense
from jaxcur.operators.operator import Operator

__all__ = ["Dense", "Operator"]
