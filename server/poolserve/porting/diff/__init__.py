"""`diff_models`: the differences between the pooling layers of two models, and their fixes.

pairing     which node of one model corresponds to which node of the other
blocks      a pooling with the ops next to it, resolved for one input size
probes      the inputs on which two blocks are run
drift       the rule on which two blocks differ, with a counterexample
fixes       the layer or sequence that makes the second model's node equal the first's
source_code a fix in the syntax of the second model, with its names
pairs       the comparison of two nodes
models      `diff_models`, and its result
"""

from .fixes import Fix
from .models import ModelDiff, compare_models, diff_models
from .pairs import PairReport

__all__ = ["Fix", "ModelDiff", "PairReport", "compare_models", "diff_models"]
