"""Pointers and short vectors for Numba.

LLVM does not vectorise loops over run-time strides, and a kernel specialised on each feature count
would compile again for each. These operations name the vectors outright; LLVM maps them to the
processor's own. Arithmetic is strict IEEE, so a lane's result never depends on the other lanes.

Vectors take `+ - * /`, `abs`, `-` and comparisons, with each other or with scalars. Comparisons
give masks, which take `& | ~`. An argument called `like` only lends its type. `where`, `fma`, `sqrt`,
`load`, `store`, `width_of` and `any_lane` also take scalars alone.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Pointer = Any
Vector = Any
Mask = Any

_INT32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


class _Emitter:
    """The arguments of one operation, and the means to write its instructions."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.kinds, self.result = signature.args, signature.return_type

    def llvm(self, kind: Any) -> Any:
        return self.context.get_value_type(kind)

    def scalar(self, position: int, kind: Any = types.int64) -> Any:
        return self.context.cast(self.builder, self.values[position], self.kinds[position], kind)

    def vector(self, position: int, kind: Any) -> Any:
        """An argument as a vector, repeating it if it is a scalar, unless `kind` is a scalar's too."""
        if not isinstance(kind, VectorType):
            return self.scalar(position, kind)
        if isinstance(self.kinds[position], VectorType):
            return self.values[position]
        single = self.pack([self.scalar(position, kind.dtype)])
        return self.shuffle(single, single, [0] * kind.width)

    def pack(self, elements: Sequence[Any]) -> Any:
        packed = ir.Constant(ir.VectorType(elements[0].type, len(elements)), ir.Undefined)
        for lane, element in enumerate(elements):
            packed = self.builder.insert_element(packed, element, _INT32(lane))
        return packed

    def shuffle(self, left: Any, right: Any, lanes: Sequence[int]) -> Any:
        order = ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(left, right, order)

    def convert(self, vector: Any, dtype: Any) -> Any:
        target = ir.VectorType(self.llvm(dtype), vector.type.count)
        if target == vector.type:
            return vector
        if isinstance(vector.type.element, ir.IntType):
            return self.builder.sitofp(vector, target)
        if isinstance(dtype, types.Integer):
            return self.builder.fptosi(vector, target)
        return (self.builder.fpext if dtype == types.float64 else self.builder.fptrunc)(vector, target)

    def element(self) -> Any:
        """The address that the first two arguments, a pointer and an offset, name."""
        return self.builder.gep(self.values[0], [self.scalar(1)])

    def elements(self, width: int) -> Any:
        stored = ir.VectorType(self.llvm(self.kinds[0].dtype), width)
        return self.builder.bitcast(self.element(), stored.as_pointer())

    def call(self, name: str) -> Any:
        """An LLVM intrinsic of as many vectors as there are arguments."""
        kind, vectors = self.result, [self.vector(k, self.result) for k in range(len(self.values))]
        signature = ir.FunctionType(self.llvm(kind), [self.llvm(kind)] * len(vectors))
        suffix = f"v{kind.width}f{kind.dtype.bitwidth}" if isinstance(kind, VectorType) else "f64"
        full_name = f"llvm.{name}.{suffix}"
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, full_name), vectors
        )


def _emits(signature: Any, emit: Callable[[_Emitter], Any]) -> Any:
    def generate(*site: Any) -> Any:
        emitter = _Emitter(*site)
        value = emit(emitter)
        return emitter.context.get_dummy_value() if emitter.result == types.none else value

    return signature, generate


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


@intrinsic
def keep_loops(_: Any) -> Any:
    """Have LLVM neither unroll nor vectorise the caller's loops, which halves its time to compile."""
    return _emits(types.none(), lambda e: e.builder.function.attributes.add("optsize"))


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to scalars of `like`'s type; index it as an array."""
    result = types.CPointer(types.unliteral(like))
    return _emits(result(address, like), lambda e: e.builder.inttoptr(e.scalar(0), e.llvm(result)))


@intrinsic
def address_of(_: Any, source: Any) -> Any:
    return _emits(types.int64(source), lambda e: e.builder.ptrtoint(e.values[0], e.llvm(types.int64)))


@intrinsic
def advance(_: Any, source: Any, offset: Any) -> Any:
    return _emits(source(source, offset), _Emitter.element)


@intrinsic
def prefetch(_: Any, source: Any, offset: Any) -> Any:
    """Ask for a cache line early. Any address is safe."""

    def emit(e: _Emitter) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(e.builder.module, signature, "llvm.prefetch.p0")
        e.builder.call(function, [e.builder.bitcast(e.element(), cgutils.voidptr_t), *map(_INT32, (0, 3, 1))])

    return _emits(types.none(source, offset), emit)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, width: Any) -> Any:
    """`value` in each lane. `width` is a constant, or a tuple as long as the vector."""
    lanes = len(width) if isinstance(width, types.BaseTuple) else width.literal_value
    result = VectorType(value, lanes)
    return _emits(result(value, width), lambda e: e.vector(0, result))


@intrinsic
def width_of(_: Any, vector: Any) -> Any:
    return _emits(types.int64(vector), lambda e: ir.IntType(64)(getattr(vector, "width", 1)))


@intrinsic
def load(_: Any, source: Any, offset: Any, like: Any) -> Any:
    """Consecutive elements, converted to `like`'s type."""
    if not isinstance(like, VectorType):
        return _emits(source.dtype(source, offset, like), lambda e: e.builder.load(e.element()))
    return _emits(
        like(source, offset, like),
        lambda e: e.convert(e.builder.load(e.elements(like.width), align=1), like.dtype),
    )


@intrinsic
def load_part(_: Any, source: Any, offset: Any, like: Any, count: Any) -> Any:
    """The first `count` of those elements, then zeros. The others are not touched, and need not exist."""

    def emit(e: _Emitter) -> Any:
        places, counts = e.elements(like.width), VectorType(types.int64, like.width)
        inside = e.builder.icmp_signed("<", e.llvm(counts)(list(range(like.width))), e.vector(3, counts))
        arguments = places, _INT32(1), inside, e.llvm(like)([0.0] * like.width)
        signature = ir.FunctionType(e.llvm(like), [argument.type for argument in arguments])
        name = f"llvm.masked.load.v{like.width}f64.p0"
        return e.builder.call(cgutils.get_or_insert_function(e.builder.module, signature, name), arguments)

    return _emits(like(source, offset, like, count), emit)


@intrinsic
def store(_: Any, target: Any, offset: Any, vector: Any) -> Any:
    if not isinstance(vector, VectorType):
        return _emits(
            types.none(target, offset, vector),
            lambda e: e.builder.store(e.scalar(2, target.dtype), e.element()),
        )
    return _emits(
        types.none(target, offset, vector),
        lambda e: e.builder.store(e.convert(e.values[2], target.dtype), e.elements(vector.width), align=1),
    )


@intrinsic
def gather(_: Any, source: Any, offset: Any, stride: Any, like: Any) -> Any:
    """Lane k is `source[offset + k * stride]`, converted to `like`'s type."""

    def emit(e: _Emitter) -> Any:
        first, step = e.element(), e.scalar(2)
        places = (e.builder.gep(first, [e.builder.mul(step, step.type(k))]) for k in range(like.width))
        return e.convert(e.pack([e.builder.load(place) for place in places]), like.dtype)

    return _emits(like(source, offset, stride, like), emit)


@intrinsic
def load_transposed(_: Any, source: Any, offset: Any, stride: Any, like: Any) -> Any:
    """The four columns of four rows that are `stride` apart, as vectors of `like`'s type."""
    result = types.UniTuple(like, 4)

    def emit(e: _Emitter) -> Any:
        first, step, row_type = e.element(), e.scalar(2), e.elements(4).type
        places = (e.builder.gep(first, [e.builder.mul(step, step.type(k))]) for k in range(4))
        a, b, c, d = (e.builder.load(e.builder.bitcast(place, row_type), align=1) for place in places)
        pairs = [(e.shuffle(a, b, lanes), e.shuffle(c, d, lanes)) for lanes in ((0, 4, 1, 5), (2, 6, 3, 7))]
        columns = [e.shuffle(*pair, lanes) for pair in pairs for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))]
        return e.context.make_tuple(e.builder, result, [e.convert(column, like.dtype) for column in columns])

    return _emits(result(source, offset, stride, like), emit)


@intrinsic
def collect(_: Any, addresses: Any, offset: Any, stored: Any, like: Any) -> Any:
    """Lane k is `pointer(addresses[k], stored)[offset]`, converted to `like`'s type."""

    def emit(e: _Emitter) -> Any:
        starts = (e.builder.load(e.builder.gep(e.values[0], [_INT32(k)])) for k in range(like.width))
        sources = (e.builder.inttoptr(start, e.llvm(stored).as_pointer()) for start in starts)
        elements = [e.builder.load(e.builder.gep(source, [e.scalar(1)])) for source in sources]
        return e.convert(e.pack(elements), like.dtype)

    return _emits(like(addresses, offset, stored, like), emit)


@intrinsic
def converted(_: Any, vector: Any, like: Any) -> Any:
    return _emits(like(vector, like), lambda e: e.convert(e.values[0], like.dtype))


@intrinsic
def load_pairs(_: Any, source: Any, offset: Any, like: Any) -> Any:
    """The two columns of consecutive pairs, as vectors of `like`'s type."""
    result, count = types.UniTuple(like, 2), 2 * like.width

    def emit(e: _Emitter) -> Any:
        both = e.builder.load(e.elements(count), align=1)
        columns = (e.convert(e.shuffle(both, both, range(k, count, 2)), like.dtype) for k in (0, 1))
        return e.context.make_tuple(e.builder, result, list(columns))

    return _emits(result(source, offset, like), emit)


@intrinsic
def pack(_: Any, scalars: Any, like: Any) -> Any:
    """A tuple of scalars as a vector of `like`'s type."""
    return _emits(
        like(scalars, like),
        lambda e: e.convert(e.pack(cgutils.unpack_tuple(e.builder, e.values[0])), like.dtype),
    )


@intrinsic
def lane(_: Any, vector: Any, position: Any) -> Any:
    return _emits(
        vector.dtype(vector, position), lambda e: e.builder.extract_element(e.values[0], e.scalar(1))
    )


@intrinsic
def with_lane(_: Any, vector: Any, position: Any, value: Any) -> Any:
    return _emits(
        vector(vector, position, value),
        lambda e: e.builder.insert_element(e.values[0], e.scalar(2, vector.dtype), e.scalar(1)),
    )


@intrinsic
def shifted_up(_: Any, vector: Any) -> Any:
    """A zero, then all the lanes but the last."""
    order = [vector.width, *range(vector.width - 1)]
    return _emits(
        vector(vector), lambda e: e.shuffle(e.values[0], e.llvm(vector)([0.0] * vector.width), order)
    )


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """Of whole float64 numbers from -1022 to 1023."""

    def emit(e: _Emitter) -> Any:
        floats, words = e.llvm(exponent), e.llvm(VectorType(types.int64, exponent.width))
        biased = e.builder.fadd(e.values[0], floats([2.0**52 + 1023] * exponent.width))  # now in the low bits
        return e.builder.bitcast(
            e.builder.shl(e.builder.bitcast(biased, words), words([52] * exponent.width)), floats
        )

    return _emits(exponent(exponent), emit)


@intrinsic
def exponent_of(_: Any, vector: Any) -> Any:
    """The floor of the binary logarithm of positive, normal float64 numbers."""

    def emit(e: _Emitter) -> Any:
        words = e.llvm(VectorType(types.int64, vector.width))
        biased = e.builder.lshr(e.builder.bitcast(e.values[0], words), words([52] * vector.width))
        return e.convert(e.builder.sub(biased, words([1023] * vector.width)), types.float64)

    return _emits(vector(vector), emit)


def _by_halves(vector: Any, combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(e: _Emitter) -> Any:
        value = e.values[0]
        while half := value.type.count // 2:
            value = combine(
                e.builder, *(e.shuffle(value, value, range(first, first + half)) for first in (0, half))
            )
        return e.builder.extract_element(value, _INT32(0))

    return _emits(vector.dtype(vector), emit)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    return _by_halves(vector, ir.IRBuilder.fadd)


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Of lanes that are not NaN."""
    return _by_halves(vector, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def folded(_: Any, vector: Any, like: Any) -> Any:
    """A vector of `like`'s lanes: the sum of the two halves of one that has twice as many."""

    def emit(e: _Emitter) -> Any:
        if vector.width == like.width:
            return e.values[0]
        lanes = range(vector.width)
        halves = (
            e.shuffle(e.values[0], e.values[0], own) for own in (lanes[: like.width], lanes[like.width :])
        )
        return e.builder.fadd(*halves)

    return _emits(like(vector, like), emit)


@intrinsic
def totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The sums of four vectors of four lanes, as one vector."""

    def emit(e: _Emitter) -> Any:
        def fold(left: Any, right: Any, low: Sequence[int], high: Sequence[int]) -> Any:
            return e.builder.fadd(e.shuffle(left, right, low), e.shuffle(left, right, high))

        ab, cd = (fold(e.values[k], e.values[k + 1], (0, 4, 2, 6), (1, 5, 3, 7)) for k in (0, 2))
        return fold(ab, cd, (0, 1, 6, 7), (2, 3, 4, 5))

    return _emits(a(a, b, c, d), emit)


@intrinsic
def broadcast_totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The sums of four vectors of eight lanes, each in all the lanes of its own."""
    result = types.UniTuple(a, 4)

    def emit(e: _Emitter) -> Any:
        def fold(left: Any, right: Any, low: Sequence[int], step: int) -> Any:
            return e.builder.fadd(
                e.shuffle(left, right, low), e.shuffle(left, right, [k ^ step for k in low])
            )

        ab, cd = (fold(e.values[k], e.values[k + 1], (0, 8, 1, 9, 4, 12, 5, 13), 2) for k in (0, 2))
        halves = fold(ab, cd, (0, 1, 8, 9, 4, 5, 12, 13), 2)
        whole = e.builder.fadd(halves, e.shuffle(halves, halves, (4, 5, 6, 7, 0, 1, 2, 3)))
        copies = [e.shuffle(whole, whole, [k] * 4 + [k + 4] * 4) for k in range(4)]
        return e.context.make_tuple(e.builder, result, copies)

    return _emits(result(a, b, c, d), emit)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where the processor has it."""
    return _emits((_vector_among(a, b, c) or types.float64)(a, b, c), lambda e: e.call("fmuladd"))


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return _emits(vector(vector), lambda e: e.call("sqrt"))


@intrinsic
def log(_: Any, vector: Any) -> Any:
    return _emits(vector(vector), lambda e: e.call("log"))


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    return _emits(vector(vector), lambda e: e.call("exp"))


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`mask` may also be one boolean for all the lanes."""
    result = _vector_among(chosen, otherwise) or (
        VectorType(types.float64, mask.width)
        if isinstance(mask, VectorType)
        else typing.unify_types(types.unliteral(chosen), types.unliteral(otherwise))
    )
    return _emits(
        result(mask, chosen, otherwise),
        lambda e: e.builder.select(e.values[0], e.vector(1, result), e.vector(2, result)),
    )


@intrinsic
def lane_bits(_: Any, mask: Any) -> Any:
    """The mask as a number, with bit k for lane k."""
    bits = ir.IntType(mask.width)
    return _emits(
        types.int64(mask), lambda e: e.builder.zext(e.builder.bitcast(e.values[0], bits), ir.IntType(64))
    )


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    if not isinstance(mask, VectorType):
        return _emits(types.boolean(mask), lambda e: e.scalar(0, types.boolean))
    bits = ir.IntType(mask.width)
    return _emits(
        types.boolean(mask),
        lambda e: e.builder.icmp_unsigned("!=", e.builder.bitcast(e.values[0], bits), bits(0)),
    )


def _define_binary(functions: Sequence[Any], emit: Callable[..., Any], gives_mask: bool = False) -> None:
    def infer(left: Any, right: Any) -> Any:
        vector = _vector_among(left, right)
        return VectorType(types.boolean, vector.width) if vector and gives_mask else vector

    def generate(*site: Any) -> Any:
        e = _Emitter(*site)
        vector = _vector_among(*e.kinds)
        return emit(e.builder, e.vector(0, vector), e.vector(1, vector))

    for function in functions:
        type_callable(function)(lambda _: infer)
        for scalar in (VectorType, types.Number, types.Boolean):
            lower_builtin(function, VectorType, scalar)(generate)
        lower_builtin(function, types.Number, VectorType)(generate)


def _define_unary(function: Any, emit: Callable[[_Emitter], Any]) -> None:
    type_callable(function)(lambda _: lambda operand: _vector_among(operand))
    lower_builtin(function, VectorType)(lambda *site: emit(_Emitter(*site)))


def _comparison(symbol: str) -> Callable[..., Any]:
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, left, right: compare(builder, symbol, left, right)


_define_binary((operator.add, operator.iadd), ir.IRBuilder.fadd)
_define_binary((operator.sub, operator.isub), ir.IRBuilder.fsub)
_define_binary((operator.mul, operator.imul), ir.IRBuilder.fmul)
_define_binary((operator.truediv, operator.itruediv), ir.IRBuilder.fdiv)
_define_binary((operator.and_, operator.iand), ir.IRBuilder.and_)
_define_binary((operator.or_, operator.ior), ir.IRBuilder.or_)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_binary((getattr(operator, _name),), _comparison(_symbol), gives_mask=True)
_define_unary(operator.neg, lambda e: e.builder.fneg(e.values[0]))
_define_unary(
    operator.invert, lambda e: e.builder.xor(e.values[0], e.pack([cgutils.true_bit] * e.result.width))
)
_define_unary(abs, lambda e: e.call("fabs"))
