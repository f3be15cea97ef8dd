"""CUR decomposition in JAX: A ~ C @ U @ R, from actual columns and rows of A."""

from jaxcur import cores, operators, select, sketch
from jaxcur.base.lazy import lazy_submodules
from jaxcur.base.status import ErrorKind, Status
from jaxcur.decompose.cur import cur, from_indices
from jaxcur.decompose.interpolative import Interpolative, interpolative
from jaxcur.decompose.loss import cur_loss, reconstruction_loss
from jaxcur.decompose.nystrom import Nystrom, nystrom
from jaxcur.decompose.result import CUR, Info
from jaxcur.decompose.selection import select_columns, select_rows
from jaxcur.decompose.streaming import Stream
from jaxcur.decompose.tolerance import cur_to_tolerance
from jaxcur.io import load, save
from jaxcur.linalg.factors import Factors
from jaxcur.select.leverage import leverage_scores
from jaxcur.select.selector import Selection

__version__ = "0.1.0"
__getattr__ = lazy_submodules(__name__, "apps", "nn", "plot", "sklearn")

__all__ = [
    "CUR",
    "ErrorKind",
    "Factors",
    "Info",
    "Interpolative",
    "Nystrom",
    "Selection",
    "Status",
    "Stream",
    "cores",
    "cur",
    "cur_loss",
    "cur_to_tolerance",
    "from_indices",
    "interpolative",
    "leverage_scores",
    "load",
    "nystrom",
    "operators",
    "reconstruction_loss",
    "save",
    "select",
    "select_columns",
    "select_rows",
    "sketch",
]
