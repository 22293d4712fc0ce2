"""The weight formats, as parameters of tests that compile a kernel for each."""

import pytest

from tokenloom_kernels.interface import WeightFormat

# Each of these is made of parts that the others have too, so they are left to `make test-large`.
_ALIKE = ("Q5_K", "IQ4_NL", "INT4_32", "INT4_64", "INT8_32", "INT8_128", "FP8_32")
DISTINCT = [format for format in WeightFormat if format.name not in _ALIKE]


def each_of(formats, usual=DISTINCT):
    marks = [() if format is None or format in usual else pytest.mark.large for format in formats]
    return pytest.mark.parametrize(
        "format", [pytest.param(format, marks=mark) for format, mark in zip(formats, marks, strict=True)]
    )
