"""The rules that every kernel obeys, before and after every pass."""

from functools import lru_cache

from bitlathe.errors import InvalidIRError
from bitlathe.ir import expr as e
from bitlathe.ir import stmt as s
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Buffer, Expr, Memory, Op
from bitlathe.ir.printer import show
from bitlathe.ir.types import DType, Kind, boolean, f32, f64, i64

_Scope = set[e.Var | Buffer]
_Names = frozenset[e.Var | Buffer]
_INTEGER_OPS = (Op.FLOOR_DIV, Op.MOD, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR)
_NUMBER_OPS = (Op.SUB, Op.DIV, Op.FLOOR_DIV, Op.MOD, Op.SHL, Op.SHR)


def verify(kernel: s.Kernel) -> s.Kernel:
    """Return `kernel`, or raise an error that shows the first statement to break a rule."""
    _block(kernel, kernel.body, set(kernel.parameters))
    return kernel


def _block(kernel: s.Kernel, block: s.Block, outer: _Scope) -> None:
    scope = set(outer)
    for stmt in block:
        if isinstance(stmt, s.For) and stmt.kind is s.LoopKind.PARALLEL and kernel.body != (stmt,):
            raise InvalidIRError(f"kernel {kernel.name}: a parallel loop must be the whole of the kernel's body")
        if problem := _use_problem(stmt, scope) or _statement_problem(stmt, scope):
            raise InvalidIRError(f"kernel {kernel.name}: {problem}, in\n{show((stmt,))}")
        match stmt:
            case s.Let(declaration) | s.Allocate(declaration):
                scope.add(declaration)
            case s.For(var, body=body):
                _block(kernel, body, scope | {var})
            case s.While(body=body):
                _block(kernel, body, scope)
            case s.If(_, then, otherwise):
                _block(kernel, then, scope)
                _block(kernel, otherwise, scope)


def _use_problem(stmt: s.Stmt, scope: _Scope) -> str | None:
    declared = stmt.var if isinstance(stmt, s.Let | s.For) else None
    for used in stmt.children:
        if isinstance(used, Expr) and used is not declared:
            problem, names = _examined(used)
            if not names <= scope:
                return f"{min(item.name for item in names - scope)} is not in scope"
            if problem:
                return problem
    return None


@lru_cache(maxsize=1 << 14)  # A pass leaves most expressions as they were.
def _examined(expr: Expr) -> tuple[str | None, _Names]:
    """An expression's first problem in any scope, and the names that it needs to have in scope."""
    problem = _expression_problem(expr)
    names: _Names = frozenset([expr] if isinstance(expr, e.Var) else [expr.buffer] if isinstance(expr, e.Load) else [])
    for inner_problem, inner_names in map(_examined, expr.children):
        problem, names = problem or inner_problem, names | inner_names
    return problem, names - {expr.axis} if isinstance(expr, e.Reduce) else names


def _statement_problem(stmt: s.Stmt, scope: _Scope) -> str | None:
    match stmt:
        case s.Let(item) | s.For(item) | s.Allocate(item) if item in scope:
            return f"{item.name} is declared twice"
        case s.Let(var, value) if var.dtype != value.dtype:
            return f"a value of {value.dtype} is bound to a variable of {var.dtype}"
        case s.Allocate(buffer) if buffer.memory is Memory.GLOBAL:
            return "global memory is allocated inside a kernel"
        case s.Allocate(buffer) if not all(isinstance(extent, e.Const) for extent in buffer.shape):
            return "an allocation's shape is not constant"
        case s.Store(place, value) if value.dtype not in (place.dtype, place.dtype.scalar):
            return f"a value of {value.dtype} is stored in a place of {place.dtype}"
        case s.For(extent=extent) if extent.dtype != i64:
            return "a loop's extent is not an index"
        case s.For(var, extent) if var.bounds.low > 0 or var.bounds.high < bounds(extent).high - 1:
            return "a loop can leave its variable's bounds"
        case s.For(extent=extent, kind=s.LoopKind.UNROLLED) if not isinstance(extent, e.Const):
            return "an unrolled loop's extent is not constant"
        case s.If(condition) | s.While(condition) if condition.dtype != boolean:
            return "a condition is not one truth value"
    return None


def _expression_problem(expr: Expr) -> str | None:
    match expr:
        case e.Binary():
            return _binary_problem(expr)
        case e.Load():
            return _access_problem(expr)
        case e.Reduce():
            return "a reduction has not been made a loop"
        case e.Fold(_, a) | e.Math(_, (a, *_)) if problem := _storage_problem(a.dtype):
            return problem
        case e.Math(function) if expr.dtype.scalar not in ((f32, f64) if function.is_basic else (f32,)):
            return f"{function.value} is applied to {expr.dtype}, which must be cast to f32 first"
        case e.Math(_, operands):
            return _operands_problem(expr, *operands)
        case e.Bitcast(source, to) if boolean in (source.dtype.scalar, to):
            return "a truth value has no bits, and must be cast"
        case e.Select(condition, if_true, if_false):
            return _mask_problem(expr, condition) or _operands_problem(expr, if_true, if_false)
        case e.Bitcast(source) if source.dtype.nbytes != expr.dtype.nbytes or not expr.lanes:
            return f"{source.dtype} does not fill whole lanes of {expr.dtype.scalar}"
        case e.Broadcast(source) if source.lanes != 1:
            return "a vector is broadcast"
        case e.Pick(sources) if len({source.dtype for source in sources}) != 1 or sources[0].lanes == 1:
            return "lanes are picked from what are not vectors of one type"
        case e.Pick(sources, positions) if min(positions) < 0 or max(positions) >= len(sources) * sources[0].lanes:
            return "a lane is picked that does not exist"
        case e.Fold(_, source) if source.lanes.bit_count() != 1:
            return "a fold's lanes are not a power of two"
        case e.Call(intrinsic, operands) if tuple(operand.dtype for operand in operands) != intrinsic.operands:
            return f"{intrinsic.name} takes {', '.join(map(str, intrinsic.operands))}"
        case e.Lookup(_, dtype, index) if index.dtype.scalar != DType(Kind.UINT, min(dtype.bits, 32)):
            return f"a table of {dtype} is indexed by {index.dtype.scalar}"
    return None


def _binary_problem(expr: e.Binary) -> str | None:
    op, dtype = expr.op, expr.a.dtype
    unfit = _INTEGER_OPS if dtype.is_float else _NUMBER_OPS if dtype.scalar == boolean else (Op.DIV,)
    if op in unfit:
        return f"{op.value} is applied to {dtype}"
    return _storage_problem(dtype) or _operands_problem(expr, expr.a, expr.b)


def _storage_problem(dtype: DType) -> str | None:
    is_narrow = dtype.is_float and dtype.bits < 32
    return f"{dtype.scalar} is for storage, and must be cast to f32 first" if is_narrow else None


def _operands_problem(result: Expr, *operands: Expr) -> str | None:
    if any(x.dtype.scalar != operands[0].dtype.scalar or x.lanes not in (1, result.lanes) for x in operands):
        return f"operands of {' and '.join(str(operand.dtype) for operand in operands)} are mixed"
    return None


def _mask_problem(result: Expr, mask: Expr) -> str | None:
    return None if mask.dtype in (boolean, boolean.vector(result.lanes)) else f"{mask.dtype} is used as a mask"


def _access_problem(access: e.Load) -> str | None:
    buffer = access.buffer
    if buffer.format is not None:
        return f"{buffer.name} is accessed without a decoder"
    if len(access.indices) != len(buffer.shape):
        return f"{buffer.name} has {len(buffer.shape)} dimensions, not {len(access.indices)}"
    if buffer.dtype.lanes > 1 and (access.mask is not None or any(index.lanes > 1 for index in access.indices)):
        return f"{buffer.name} holds vectors, which are accessed whole"
    mask_problem = None if access.mask is None else _mask_problem(access, access.mask)
    return mask_problem or _operands_problem(access, e.lift(0), *access.indices)
