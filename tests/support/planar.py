"""Steps of an NCHW network as the classifier gives them: each with its own shapes."""

import numpy as np

from tests.support.graphs import Sketch


class Planar(Sketch):
    def step(self):
        self.steps = (self.steps[0] + 1 if self.steps else 0,)

    def conv(self, x, channels, size=3, stride=1):
        self.step()
        margins = [[0, 0], *[[size // 2] * 2] * 2, [0, 0]]
        image = self.PAD(self.TRANSPOSE(x, [0, 2, 3, 1]), margins)
        weights = self.normal(channels, size, size, x.shape[1]) / np.float32(size * 2)
        y = self.CONV_2D(
            image, weights, np.zeros(channels, np.float32), stride_h=stride, stride_w=stride
        )
        return self.TRANSPOSE(y, [0, 3, 1, 2])

    def batch_norm(self, x):
        self.step()
        y, channels = self.RESHAPE(x, [*x.shape[:2], -1]), x.shape[1]
        y = self.MUL(self.SUB(y, self.normal(channels, 1)), self.positive(channels, 1))
        return self.RESHAPE(self.ADD(y, self.normal(channels, 1)), x.shape)

    def flat(self, kind, *operands):
        self.step()
        y = self.op(kind, *(self.RESHAPE(x, [-1]) for x in operands))
        return self.RESHAPE(y, operands[0].shape)

    def block(self, x):
        y = self.flat("RELU", self.batch_norm(self.conv(x, 5)))
        return self.flat("RELU", self.flat("ADD", self.batch_norm(self.conv(y, x.shape[1])), x))

    def global_mean(self, x):
        self.step()
        return self.RESHAPE(
            self.MEAN(self.RESHAPE(x, [-1, x.shape[2] * x.shape[3]]), [1]), x.shape[:2]
        )

    def dense(self, x, units):
        self.step()
        rows = self.RESHAPE(x, [x.shape[0], -1])
        return self.BATCH_MATMUL(rows, self.normal(rows.shape[1], units))
