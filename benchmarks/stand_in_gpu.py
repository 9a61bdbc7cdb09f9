"""A second device that computes on the host, but refuses what a GPU refuses.

Its tensors do not mix with the host's, and do not turn into NumPy arrays. It shows that every
tensor is in the right place, and runs the branches that only a GPU takes. It says nothing of CUDA.
"""

from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from skysieve import running
from skysieve.geometry import beams
from skysieve.training import team

aten, KERNELS = torch.ops.aten, torch.library.Library("aten", "IMPL", "PrivateUse1")
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
INDEXING += (aten._index_put_impl_.default,)


@cache
def device():
    """Registering it changes the whole process, and must come before its first gradient."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("away")
    # Lists of indices become tensors below the reach of `Mode`.
    KERNELS.impl(
        "empty_strided",
        lambda size, stride, dtype=None, **rest: Away(
            torch.empty_strided(size, stride, dtype=dtype)
        ),
    )
    KERNELS.impl("_copy_from", lambda x, to, non_blocking=False: to.values.copy_(x))
    return torch.device("away", 0)


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, x):
        dense = x.layout == torch.strided
        layout = {"strides": x.stride(), "storage_offset": x.storage_offset()} if dense else {}
        self = cls._make_wrapper_subclass(cls, x.shape, dtype=x.dtype, device=device(), **layout)
        self.values = x
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a tensor on the device to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.values.tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy


CALLS = Counter()


def dispatch(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    target, away = kwargs.get("device"), any(isinstance(x, Away) for x in tensors)
    if not away and (target is None or target.type == "cpu"):
        return op(*args, **kwargs)
    checked = [args[0], *args[2:3]] if op in INDEXING else tensors
    at_home = any(not isinstance(x, Away) and x.ndim for x in checked)
    if away and at_home and op != aten.copy_.default:
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    CALLS[op] += 1
    op = aten.conj_physical.default if op == aten._conj.default else op  # a lazy one gets lost
    kwargs = kwargs | ({} if target is None else {"device": torch.device("cpu")})
    inner, options = tree_map(lambda x: x.values if isinstance(x, Away) else x, (args, kwargs))
    out, given = (
        op(*inner, **options),
        {id(x.values if isinstance(x, Away) else x): x for x in tensors},
    )
    if target is not None and target.type == "cpu":
        return out

    def wrap(x):
        if not isinstance(x, torch.Tensor):
            return x
        return given[id(x)] if id(x) in given and op._schema.is_mutable else Away(x)

    return tree_map(wrap, out)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def _normal(x, seed):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(x.device)


@contextmanager
def stand_in():
    """Inside, skysieve picks this device. Yields a count of the operations done on it."""
    CALLS.clear()
    with (
        Mode(),
        patch.object(team, "choose", lambda name: device()),
        patch.object(running, "choose", lambda name: device()),
        patch.object(beams, "normal", _normal),
    ):
        yield CALLS
