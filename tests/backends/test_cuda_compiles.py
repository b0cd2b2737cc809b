import sys

import pytest
from processes import TESTS, output_of


def test_every_kernel_compiles_for_sm_90_and_not_again_for_other_options():
    pytest.importorskip("triton")
    names = output_of(
        sys.executable, TESTS / "helpers" / "compile_for_sm90.py", TRITON_INTERPRET=None
    ).split()
    assert set(names) == {"softmax_rows", "ppo_clip_rows", "squared_error_rows"}
