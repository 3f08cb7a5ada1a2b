"""The instructions that a plain formula may have: none that stores outside its own variables,
imports, or catches an error. Bytecode needs no source file, and is what really runs."""

import dis
import functools
import re
from types import CodeType

import torch

from . import NotPlainError

_ACCEPTED = re.compile(
    r"""
    (LOAD|STORE|DELETE)_FAST\w* | STORE_(DEREF|SUBSCR)
    | LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|ASSERTION_ERROR|GLOBAL|DEREF|CLOSURE)
    | LOAD_(ATTR|METHOD|SUPER_ATTR)
    | (UNARY|BINARY|INPLACE)_\w+ | (COMPARE|CONTAINS|IS)_OP | TO_BOOL
    | (BUILD|LIST|DICT|UNPACK|FORMAT)_\w+ | CONVERT_VALUE
    | \w*JUMP\w* | NOT_TAKEN | (GET|FOR|POP)_ITER | END_FOR
    | CALL\w* | PRECALL | KW_NAMES | RETURN_\w+ | RAISE_VARARGS | RERAISE | YIELD_VALUE | GEN_START
    | MAKE_(FUNCTION|CELL) | SET_FUNCTION_ATTRIBUTE | COPY_FREE_VARS
    | POP_TOP | PUSH_NULL | COPY | SWAP | DUP_\w+ | ROT_\w+ | RESUME | NOP | EXTENDED_ARG
    """,
    re.VERBOSE,
)


@functools.lru_cache(256)
def check(code: CodeType, outer_variables: tuple[str, ...]) -> None:
    """`outer_variables` are those of its closure, which existed before the call."""
    before = None
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name.startswith(("STORE", "DELETE")) and (
            not _ACCEPTED.fullmatch(name) or (name == "STORE_DEREF" and argument in outer_variables)
        ):
            raise NotPlainError(f"sets {argument}")
        if not _ACCEPTED.fullmatch(name):
            raise NotPlainError(f"has a statement that is not accepted ({name})")
        if name in ("LOAD_ATTR", "LOAD_METHOD") and argument.startswith("__"):
            raise NotPlainError(f"reads {argument}")
        if name == "IS_OP" and not _is_constant(before):
            raise NotPlainError("compares objects by identity")
        if isinstance(argument, CodeType):
            check(argument, outer_variables)
        before = instruction


def _is_constant(instruction: dis.Instruction | None) -> bool:
    """Whether it loads an object that needs no stand-in, as `None` and `torch.float32`."""
    if instruction is None:
        return False
    if instruction.opname == "LOAD_ATTR":
        return isinstance(vars(torch).get(instruction.argval), torch.dtype)
    return instruction.opname == "LOAD_CONST"
