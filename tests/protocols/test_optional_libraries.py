"""Two-party jobs where TenSEAL is absent, and their checks under `python -O`."""

import subprocess
import sys

import numpy as np
import pytest

from mpc.errors import InputError
from support.cluster import Cluster


def test_missing_tenseal_error_names_python_version_and_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpc.correlations.cross_products", None)
    x = np.arange(40.0)
    with pytest.raises(InputError, match=r"Python 3\.14 and pip install 'ssglm\[two-party\]'"):
        Cluster(triples="two-party").fit([x, x % 3], x % 7, "gaussian")


OVERSIZED_OPERAND = """
import numpy as np
from mpc.correlations.two_party import TwoPartyProvider
from mpc.ring import Z64
from mpc.roles import Roles

provider = TwoPartyProvider("a", Roles(("a", "b"), None), None)
operand = np.array([{value}], np.int64).view(np.uint64)
list(provider.mask_operands([(Z64, operand, [(1,), (1,)], 26)]))
"""


@pytest.mark.parametrize(
    ("value", "refused"), [(2**25 - 1, False), (-(2**25), False), (2**25, True)]
)
def test_flood_width_is_checked_without_assertions(value, refused):
    command = [sys.executable, "-O", "-c", OVERSIZED_OPERAND.format(value=value)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert ("exceeds the 26 bits" in process.stderr) == refused
    assert bool(process.returncode) == refused
