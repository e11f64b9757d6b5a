"""How each of a graph's weights is packed, which is chosen when a kernel first reads it."""

from dataclasses import dataclass, replace

from bitlathe.decode.decoder import Decoder
from bitlathe.graph.backend import Backend
from bitlathe.ir.expr import Buffer, Expr, Load, lift, maximum, minimum, select
from bitlathe.ir.types import f32
from bitlathe.ir.walk import Tree, rewrite


@dataclass(frozen=True, eq=False, kw_only=True)
class AsStored(Buffer):
    """A rotated weight's values as they are stored, with the rotation not undone."""

    weight: Buffer

    @staticmethod
    def of(weight: Buffer) -> "AsStored":
        assert weight.format
        return AsStored(weight.name, f32, weight.shape, format=replace(weight.format, rotation=None), weight=weight)


@dataclass(frozen=True, slots=True)
class Weights:
    decoders: dict[Buffer, Decoder]  # It adds to these.
    backend: Backend

    def decoder(self, w: Buffer) -> Decoder:
        w = w.weight if isinstance(w, AsStored) else w
        if w not in self.decoders:
            assert w.format is not None
            rows, columns = w.extents
            self.decoders[w] = Decoder.for_weight(w.name, self.backend.packing((rows, columns), w.format))
        return self.decoders[w]

    def decoded(self, tree: Tree) -> Tree:
        """Reads of a weight outside a contraction, such as an embedding's, go to the same packed planes."""

        def decode(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or expr.buffer.format is None:
                return expr
            decoder, shape = self.decoder(expr.buffer), expr.buffer.shape
            if expr.mask is None:
                return decoder.element(*expr.indices)
            # A decoder takes no mask, so it reads the nearest element that there is.
            nearest = (
                maximum(minimum(index, extent - 1), 0) for index, extent in zip(expr.indices, shape, strict=True)
            )
            return select(expr.mask, lift(0, f32) if lift(0) in shape else decoder.element(*nearest), 0)

        return rewrite(tree, decode)
