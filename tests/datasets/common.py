import pytest
import torch

import functional_grads as fg


class Interrupted(Exception):
    pass


def batches_of(task, size=3):
    return list(zip(task.x.split(size), task.y.split(size), strict=True))


def until(batches, count):
    """The first `count` batches, and then an error."""
    yield from batches[:count]
    raise Interrupted


def interrupt(transform, batches, count, path, *args):
    with pytest.raises(Interrupted):
        fg.over_batches(transform, until(batches, count), store=path)(*args)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def assert_identical(found, expected):
    """The same containers and the same bits."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected.detach().cpu(), rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_identical(list(found.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    elif hasattr(expected, "__dataclass_fields__"):
        assert_identical(vars(found), vars(expected))
    else:
        assert found == expected
