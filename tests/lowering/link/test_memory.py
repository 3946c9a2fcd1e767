import random

from lowering.link.memory import Buffer, Input, Piece, Result


def test_pieces_agree_with_a_list_of_bytes():
    rng, buffer = random.Random(0), Buffer("b", is_input=True)
    expected = [(Input("b"), at) for at in range(60)]
    for position in range(200):
        start, end = sorted(rng.sample(range(50), 2))
        source = Result(position, "y")
        buffer.write([Piece(start, end, source)])
        expected[start:end] = [(source, at) for at in range(end - start)]
        start, end = sorted(rng.sample(range(61), 2))
        pieces = buffer.contents(start, end)
        found = [(piece.source, piece.offset + at) for piece in pieces for at in range(piece.size)]
        assert found == expected[start:end]
