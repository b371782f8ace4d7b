"""The mathematics behind lrdgauss, as objects that can be checked, printed and evaluated.

>>> from derivations import DERIVATIONS
>>> conditional = DERIVATIONS["conditional"]
>>> conditional.inputs("cov")
['Sigma11', 'Sigma21', 'Sigma22']
>>> conditional.evaluate("cov", Sigma11=[[3]], Sigma21=[[1]], Sigma22=[[2]]).tolist()
[[Fraction(5, 3)]]
"""

from .catalog import DERIVATIONS, TOPICS, Topic
from .engine.checker import CheckError, check
from .engine.derivation import Derivation, Step

__all__ = ["DERIVATIONS", "TOPICS", "CheckError", "Derivation", "Step", "Topic", "check"]
