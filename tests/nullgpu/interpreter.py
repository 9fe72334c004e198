"""Makes Triton's interpreter run fla's kernels on CPU tensors, with real numbers and a GPU's rounding.

The process needs the stand-in's Triton, no card (`count=0`), and TRITON_INTERPRET=1 from its start.
"""

import functools
import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


class Rounding:
    tf32 = False  # whether fp32 dots drop the bits that tensor cores drop


@functools.cache
def interpret_fla() -> None:
    """Call before fla is imported."""
    _skip_autotuning()
    _allow_scalars_as_indices()
    _emulate_bf16()
    _give_loop_indices_a_type()


def _skip_autotuning() -> None:
    """The interpreter pays for each program, so the configuration with the largest tiles is the fastest here."""
    plain = Autotuner.__init__

    def init(self: Any, kernel: Any, names: Any, configs: list[Any], *rest: Any, **more: Any) -> None:
        largest = sorted(configs, key=lambda config: -math.prod(config.kwargs.values()))[:1]
        plain(self, kernel, names, largest, *rest, **more)

    Autotuner.__init__ = init


def _allow_scalars_as_indices() -> None:
    """The interpreter's scalars are arrays of one element, and NumPy 2.4 refuses int() of those."""
    plain = interpreter._patch_lang_tensor

    def patch_more(tensor: Any, scope: Any) -> None:
        plain(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_more


def _is_bf16(x: Any) -> bool:
    return bool(x.dtype.scalar == tl.bfloat16)


def _bits(x: Any) -> Any:
    return np.ascontiguousarray(x.data, np.float32).view(np.uint32)


def _widened(x: Any) -> Any:
    return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(x) else x


def _to_bf16(x: Any) -> Any:
    """To the nearest, and ties to even."""
    bits = _bits(x)
    return Handle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)


def _to_tf32(x: Any) -> Any:
    return Handle((_bits(x) & 0xFFFFE000).view(np.float32), tl.float32)


def _emulate_bf16() -> None:
    """The interpreter keeps bf16 as uint16. Left alone, it truncates to it and does integer arithmetic on it."""
    plain_cast, plain_binary, plain_dot = Builder.cast_impl, Builder.binary_op, Builder.create_dot
    plain_unary = Builder.unary_op

    def cast(self: Any, x: Any, to: Any) -> Any:
        return _to_bf16(_widened(x)) if to.scalar == tl.bfloat16 else plain_cast(self, _widened(x), to)

    def binary(self: Any, a: Any, b: Any, operation: Any) -> Any:
        result = plain_binary(self, _widened(a), _widened(b), operation)
        return _to_bf16(result) if _is_bf16(a) and result.data.dtype == np.float32 else result

    def unary(self: Any, x: Any, operation: Any) -> Any:
        result = plain_unary(self, _widened(x), operation)
        return _to_bf16(result) if _is_bf16(x) else result

    def dot(self: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        a, b = _widened(a), _widened(b)
        if Rounding.tf32 and precision.name == "TF32":
            a, b = _to_tf32(a), _to_tf32(b)
        return plain_dot(self, a, b, total, precision, *rest)

    Builder.cast_impl, Builder.unary_op, Builder.binary_op, Builder.create_dot = cast, unary, binary, dot
    Builder.create_fp_to_fp = lambda self, x, to, mode: cast(self, x, to)
    Builder.get_bf16 = lambda self, value: _to_bf16(Handle(np.array([value], np.float32), tl.float32))


def _give_loop_indices_a_type() -> None:
    """A loop's index is a plain int in the interpreter, and fla calls .to() on it."""
    import fla.ops.gated_delta_rule  # noqa: F401

    class Index(int):
        def to(self, dtype: Any) -> Any:
            return tl.full((), int(self), dtype)

    def typed_range(*bounds: Any) -> Iterator[Index]:
        return map(Index, range(*bounds))

    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.common", "fla.ops.gated_delta_rule")):
            vars(module)["range"] = typed_range


@contextmanager
def launches() -> Iterator[Counter[str]]:
    """The kernels that are interpreted inside the block, by name."""
    names: Counter[str] = Counter()
    run = interpreter.InterpretedFunction.run

    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        names[self.fn.__name__] += 1
        return run(self, *args, **kwargs)

    with patch.object(interpreter.InterpretedFunction, "run", counted):
        yield names
