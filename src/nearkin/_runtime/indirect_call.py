"""Calls between kernels through a function pointer, so that the callee is compiled and cached once for all callers.

Passing nested tuples of arrays copies hundreds of words. So the arguments that stay the same are written to a *frame*
once, and each call passes a pointer to them. This uses Numba's private API, so `jit` treats it as optional.
"""

from operator import attrgetter
from typing import Any

import numba
from numba import types
from numba.core.callconv import CPUCallConv
from numba.core.codegen import JITCodeLibrary
from numba.extending import intrinsic

# If Numba has moved a private name, fail at import rather than in a later search.
attrgetter("get_function_type", "call_function", "return_status_propagate")(CPUCallConv)
attrgetter("get_pointer_to_function")(JITCodeLibrary)

FRAME_LENGTH = 320
"""A frame is this many int64: a flag that is 0 until the first call, and then the fixed arguments."""


def compile_to_address(dispatcher: Any, fixed: tuple[Any, ...], varying: tuple[Any, ...]) -> int:
    """Compile `dispatcher` for a pointer to `fixed` and for `varying`, and return the address of its machine code."""
    signature = types.CPointer(numba.typeof(fixed)), numba.typeof(varying)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@intrinsic
def load_fixed_arguments(typing_context: Any, pointer: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.unpack_value(builder, pointer.dtype, values[0])

    return pointer.dtype(pointer), generate_code


@intrinsic
def call_address(typing_context: Any, address: Any, frame: Any, fixed: Any, varying: Any) -> Any:
    """Call the function at `address`, which returns None and came from `compile_to_address` for the same types."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        assert context.get_abi_sizeof(context.get_data_type(fixed)) <= 8 * (FRAME_LENGTH - 1)
        convention, argument_types = context.call_conv, (types.CPointer(fixed), varying)
        flag_pointer = context.make_array(frame)(context, builder, values[1]).data
        zero, one = (context.get_constant(types.int64, value) for value in (0, 1))
        pointer = builder.bitcast(builder.gep(flag_pointer, [one]), context.get_value_type(argument_types[0]))
        with builder.if_then(builder.icmp_signed("==", builder.load(flag_pointer), zero), likely=False):
            context.pack_value(builder, fixed, values[2], pointer)
            builder.store(one, flag_pointer)
        function = builder.inttoptr(values[0], convention.get_function_type(types.none, argument_types).as_pointer())
        status, _ = convention.call_function(builder, function, types.none, argument_types, [pointer, values[3]])
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)

    return types.void(address, frame, fixed, varying), generate_code
