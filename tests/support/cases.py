"""Parameters of which the default run takes only a few."""

import pytest


def mostly_large(values, *usual):
    """All but the `usual` ones are left to `make test-large`. A tuple is several arguments."""
    values = list(values)
    assert all(each in values for each in usual)
    return [
        pytest.param(
            *(each if type(each) is tuple else [each]), marks=() if each in usual else pytest.mark.large
        )
        for each in values
    ]
