import random

from lowering.recording.traces.events import Buffer, Content, Range
from lowering.recording.traces.memory import Memory, Upload, Zeros, bytes_of


def test_origins_give_the_bytes_that_real_buffers_would_hold():
    generator, memory = random.Random(5), Memory()
    real = {Buffer(id_, 64, ""): bytearray(64) for id_ in range(3)}

    def somewhere(size):
        span = Range(generator.choice(list(real)), generator.randint(0, 64 - size), size)
        return span, memoryview(real[span.buffer])[span.offset : span.offset + size]

    for _ in range(2000):
        size = generator.choice((0, 1, 5, 16, 40, 64))
        (target, view), (source, other) = somewhere(size), somewhere(size)
        match generator.randrange(4):
            case 0:
                view[:] = data = generator.randbytes(size)
                memory.fill(target, Upload(Content((data[:3], data[3:])), ""))
            case 1:
                view[:] = bytes(size)
                memory.fill(target, Zeros())
            case _:
                view[:] = bytes(other)
                memory.write(target, memory.read(source))
        assert bytes_of(memory.read(source)) == other
