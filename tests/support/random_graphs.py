"""Random graphs, rich in the chains that the optimizer rewrites."""

import math

import numpy as np

from lowering.graph.arrays import quantize
from lowering.graph.ir import Quantization
from tests.support.graphs import Sketch

LARGEST_TENSOR = 3000
SHAPES = [
    (1, 4, 6, 3),
    (1, 3, 4, 8),
    (2, 3, 4, 2),
    (6, 4),
    (2, 6, 5),
    (24,),
    (1, 6),
    (2, 1, 3, 2, 2),
]


class RandomSketch(Sketch):
    """Each `grow_*` method adds a few ops to a tensor, or gives None if they do not suit it."""

    def __init__(self, seed):
        super().__init__(seed)
        self.made = [self.x(*self.pick(SHAPES))]

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def build(self, length):
        growers = [getattr(self, name) for name in dir(type(self)) if name.startswith("grow_")]
        growers += [self.grow_reshape, self.grow_transpose, self.grow_affine, self.grow_join] * 2
        growers += [self.grow_window] * 3
        for _ in range(length):
            x = self.made[-1] if self.chance(0.85) else self.pick(self.made)
            y = self.pick(growers)(x)
            if y is not None and y.size <= LARGEST_TENSOR and y.rank:
                self.made.append(y)
        return self.done(
            self.made[-1], *(self.pick(self.made) for _ in range(self.pick([0, 0, 1])))
        )

    def broadcastable(self, shape):
        narrowed = [extent if self.chance(0.4) else 1 for extent in shape]
        return narrowed[self.between(0, len(shape)) if self.chance(0.3) else 0 :]

    def packed(self, matrix, axis):
        scales = np.abs(matrix).max(axis=1 - axis) / 127
        grid = Quantization(scales, np.zeros(scales.size, np.int64), axis)
        return self.DEQUANTIZE(self.constant(quantize(matrix, grid, "int8"), grid))

    def grow_reshape(self, x):
        if self.chance(0.3):
            others = [tensor.shape for tensor in self.made if tensor.size == x.size]
            return self.RESHAPE(x, self.pick(others))
        if self.chance():
            cuts = [0, *(axis for axis in range(1, x.rank) if self.chance()), x.rank]
            return self.RESHAPE(
                x, [math.prod(x.shape[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)]
            )
        shape, rest = [], x.size
        for _ in range(self.between(0, 4)):
            shape.append(self.pick([d for d in range(1, 13) if rest % d == 0]))
            rest //= shape[-1]
        return self.RESHAPE(x, [*shape, rest])

    def grow_transpose(self, x):
        return self.TRANSPOSE(x, self.random.permutation(x.rank).tolist())

    def grow_unary(self, x):
        return self.op(self.pick(["RELU", "RELU6", "RELU_N1_TO_1", "TANH", "NEG", "ABS"]), x)

    def grow_clamp(self, x):
        return self.op(self.pick(["MAXIMUM", "MINIMUM"]), x, self.pick([0.0, 6.0, 1.0, -1.0, 0.3]))

    def grow_affine(self, x):
        kind, shape = self.pick(["ADD", "SUB", "MUL", "DIV"]), self.broadcastable(x.shape)
        constant = self.positive(*shape) * np.float32(self.pick([1, 1, -1]))
        if kind != "DIV" and self.chance(0.2):
            return self.op(kind, constant, x)
        return self.op(
            kind, x, constant, fused_activation_function=self.pick(["NONE"] * 9 + ["RELU"])
        )

    def grow_join(self, x):
        if self.chance(0.3):
            other = self.x(*self.broadcastable(x.shape))
            other = self.BROADCAST_TO(other, x.shape) if self.chance(0.3) else other
        else:
            other = self.RESHAPE(self.pick([t for t in self.made if t.size == x.size]), x.shape)
        return self.op(self.pick(["ADD", "SUB", "MAXIMUM"]), *[x, other][:: self.pick([1, -1])])

    def grow_reduction(self, x):
        axes = sorted({self.between(0, x.rank - 1) for _ in range(2)})
        kind = self.pick(["SUM", "MEAN", "REDUCE_MAX"])
        if self.chance(0.7):
            return self.SUB(x, self.op(kind, x, axes, keep_dims=True))
        return self.op(kind, x, axes, keep_dims=self.chance())

    def grow_slice(self, x):
        begin = [self.between(0, extent - 1) if self.chance(0.3) else 0 for extent in x.shape]
        if self.chance(0.3):
            return self.STRIDED_SLICE(x, begin, x.shape, [self.between(1, 2) for _ in begin])
        size = [
            self.between(1, extent - start) if self.chance(0.3) else extent - start
            for extent, start in zip(x.shape, begin, strict=True)
        ]
        return self.SLICE(x, begin, size)

    def grow_halves(self, x):
        axis = self.between(0, x.rank - 1)
        if x.shape[axis] < 2:
            return None
        cut = np.eye(x.rank, dtype=int)[axis] * self.pick([1, x.shape[axis] // 2])
        first = self.SLICE(x, [0] * x.rank, np.where(cut, cut, x.shape).tolist())
        second = self.SLICE(x, cut.tolist(), [-1] * x.rank)
        second = self.TANH(second) if self.chance() else second
        return self.CONCATENATION(*[first, second][:: self.pick([1, -1])], axis=axis)

    def grow_concatenation(self, x):
        other = self.pick([tensor for tensor in self.made if tensor.shape == x.shape])
        return self.CONCATENATION(x, other, axis=self.between(-x.rank, x.rank - 1))

    def grow_pad(self, x):
        margins = [[self.pick([0, 0, 0, 1, 2]) for _ in range(2)] for _ in x.shape]
        return (
            self.PAD(x, margins) if self.chance() else self.PADV2(x, margins, self.pick([0.0, 2.0]))
        )

    def grow_along_an_axis(self, x):
        axis = self.between(0, x.rank - 1)
        if self.chance(0.3):
            return self.TILE(x, [2 if a == axis else 1 for a in range(x.rank)])
        return self.CUMSUM(x, axis) if self.chance() else self.REVERSE_V2(x, [axis])

    def grow_product(self, x):
        if x.rank < 2:
            return None
        flags = {"adj_x": self.chance(0.3), "adj_y": self.chance(0.3)}
        on_left = self.chance(0.3)
        flipped = flags["adj_y" if on_left else "adj_x"]
        inner = x.shape[-2 if on_left != flipped else -1]
        shape = [inner, self.between(1, 5)]
        shape = shape[::-1] if flags["adj_x" if on_left else "adj_y"] != on_left else shape
        other = self.normal(*shape) / np.float32(math.sqrt(inner))
        if self.chance(0.3):
            other = self.fed(other)
        elif shape[0] % 2:
            other = self.packed(other, axis=shape[1] % 2)
        return self.BATCH_MATMUL(*([other, x] if on_left else [x, other]), **flags)

    def grow_masked_softmax(self, x):
        mask = self.random.random(x.shape[-2:]) < 0.7
        return self.SOFTMAX(self.SELECT_V2(mask, self.TANH(x), self.pick([-1e9, -1e30])))

    def grow_tiled_pool(self, x):
        if x.rank < 2 or x.shape[-1] % 2 or x.shape[-2] % 2:
            return None
        window = dict.fromkeys(("filter_height", "filter_width", "stride_h", "stride_w"), 2)
        y = self.AVERAGE_POOL_2D(self.RESHAPE(x, [1, -1, x.shape[-1], 1]), **window)
        return self.RESHAPE(y, [*x.shape[:-2], x.shape[-2] // 2, -1])

    def grow_window(self, x):
        """A convolution or a pool over NCHW, as the classifier writes it."""
        images = [t.shape for t in self.made if t.rank == 4 and t.size == x.size]
        if not images:
            return None
        planar = self.RESHAPE(x, self.pick(images))
        if self.chance(0.4):
            ends = [
                n - (axis > 1 and n > 1 and self.chance()) for axis, n in enumerate(planar.shape)
            ]
            planar = self.STRIDED_SLICE(planar, [0] * 4, ends, [1, 1, *[self.between(1, 2)] * 2])
        if self.chance(0.3):
            planar = self.PAD(
                planar, [[0, 0], [0, self.pick([0, 0, 1])], [1, 0], [self.between(0, 1), 1]]
            )
        image = self.TRANSPOSE(planar, [0, 2, 3, 1])
        size, stride, channels = self.between(1, 3), self.between(1, 2), image.shape[3]
        margins = [
            [0, 0],
            *([self.between(0, size - 1) for _ in range(2)] for _ in range(2)),
            [0, 0],
        ]
        if min(image.shape[axis] + sum(margins[axis]) for axis in (1, 2)) < size:
            return None
        strides = {"stride_h": stride, "stride_w": stride}
        kind = self.pick(["CONV_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"])
        if kind == "MAX_POOL_2D":
            padded = self.PADV2(image, margins, self.pick([-1e30, 0.0]))
            y = self.MAX_POOL_2D(padded, filter_height=size, filter_width=size, **strides)
        else:
            count = self.between(2, 4) if kind == "CONV_2D" else 1
            filter_ = self.normal(count, size, size, channels) / np.float32(size)
            bias = self.normal(count if kind == "CONV_2D" else channels)
            y = self.op(kind, self.PAD(image, margins), filter_, bias, **strides)
        return self.TRANSPOSE(y, [0, 3, 1, 2])
