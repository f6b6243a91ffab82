"""Oblivious transfer delivers the selected keys, and hides the other keys and the choice bits."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mpc.errors import PartyError
from mpc.ot import base, softspoken, transfers
from mpc.ot.columns import PrgMatrix
from mpc.ot.extension import ExtensionReceiver, ExtensionSender, draw_choice_bits
from support.cluster import Cluster


def run_pair(program_a, program_b):
    """Run a function of the channel at each party. Return both results and `a`'s messages."""
    cluster = Cluster(record=True, triples="dealer")
    programs = {"a": program_a, "b": program_b, "dealer": lambda _: None}
    results = cluster.run_program(lambda session: programs[session.role](session.channel))
    received = {}
    for _, step, array in cluster.received["a"]:
        received.setdefault(step, []).append(array)
    return results["a"], results["b"], {step: np.concatenate(v) for step, v in received.items()}


def draw_uint64(*shape):
    return np.random.default_rng(shape).integers(2**64, size=shape, dtype=np.uint64)


def unpack_bits(elements):
    return np.unpackbits(np.ascontiguousarray(elements).view(np.uint8), axis=-1, bitorder="little")


def are_rows_distinct(blocks):
    rows = blocks.reshape(-1, blocks.shape[-1])
    return len({row.tobytes() for row in rows}) == len(rows)


def test_base_transfers_deliver_the_chosen_keys():
    choices = np.arange(40) % 3 == 0
    keys, selected_keys, received = run_pair(
        lambda channel: base.run_sender(channel, "b", 40),
        lambda channel: base.run_receiver(channel, "a", choices),
    )
    assert np.array_equal(selected_keys, np.where(choices[:, None], keys[1], keys[0]))
    assert are_rows_distinct(keys)
    assert are_rows_distinct(received["ot answer"])


@pytest.mark.parametrize("point", [b"\x01" + bytes(31), bytes(32), b"\x02" + bytes(31)])
def test_points_outside_the_group_are_refused(point):
    """The identity, a point of order four, and one that is not on the curve."""
    elements = np.frombuffer(point, np.uint8)
    with pytest.raises(PartyError, match="a sent an invalid curve point"):
        run_pair(
            lambda channel: channel.send_arrays("b", "ot offer", elements),
            lambda channel: base.run_receiver(channel, "a", np.ones(1, bool)),
        )
    with pytest.raises(PartyError, match="b sent an invalid curve point"):
        run_pair(
            lambda channel: base.run_sender(channel, "b", 1),
            lambda channel: channel.send_arrays("a", "ot answer", elements),
        )


def test_each_column_is_the_aes_ctr_stream_of_its_key():
    keys = draw_uint64(128, 2)
    matrix = unpack_bits(PrgMatrix(keys).draw_rows(192))
    for j, key in enumerate(keys):
        counter = j.to_bytes(4) + bytes(12)
        stream = Cipher(algorithms.AES(key.tobytes()), modes.CTR(counter)).encryptor()
        expected = unpack_bits(np.frombuffer(stream.update(bytes(24)), np.uint8))
        assert np.array_equal(matrix[:, j], expected.reshape(3, 64).T.ravel())


@pytest.mark.parametrize(("count", "width"), [(0, 2), (1, 2), (65, 8), (40_000, 3)])
def test_extended_rows_differ_by_the_secret_bits_of_the_row(count, width):
    rows, keys = draw_uint64(count, width), draw_uint64(2, 64 * width, 2)
    choices = draw_choice_bits(64 * width)
    selected_keys = np.where(choices[:, None], keys[1], keys[0])
    q, t, _ = run_pair(
        lambda channel: ExtensionSender(channel, "b", choices, selected_keys).extend_rows(count),
        lambda channel: ExtensionReceiver(channel, "a", keys).extend_rows(rows),
    )
    assert np.array_equal(unpack_bits(q ^ t), unpack_bits(rows) & choices)


def run_transfers(batches):
    def run_sender(channel):
        sender = transfers.IknpSender(channel, "b")
        return np.concatenate([sender.generate_key_pairs(len(batch)) for batch in batches], axis=1)

    def run_receiver(channel):
        receiver = transfers.IknpReceiver(channel, "a")
        return np.concatenate([receiver.receive_keys(batch) for batch in batches])

    return run_pair(run_sender, run_receiver)


def test_transfers_deliver_the_chosen_keys_and_never_repeat_one():
    batches = [draw_choice_bits(count) for count in (1, 63, 0, 20_000, 63)]
    keys, selected_keys, _ = run_transfers(batches)
    assert np.array_equal(
        selected_keys, np.where(np.concatenate(batches)[:, None], keys[1], keys[0])
    )
    assert are_rows_distinct(keys)
    assert are_rows_distinct(keys[0] ^ keys[1])  # Unhashed, every pair would differ by the secret.


@pytest.mark.parametrize("choice", [False, True])
def test_sender_view_is_uniform_for_any_choice_bits(choice):
    batches = [np.full(500, choice)] * 2
    observed = np.concatenate([run_transfers(batches)[2]["ot rows"] for _ in range(2)])
    assert are_rows_distinct(observed)
    assert (
        np.abs(unpack_bits(observed).mean(axis=0) - 0.5).max() < 0.08
    )  # Seven standard deviations.


def create_softspoken_pair():
    keys, choices = draw_uint64(2, 128, 2), draw_choice_bits(128)
    receiver = softspoken.OtReceiver(keys)
    selected_keys = np.where(choices[:, None], keys[1], keys[0])
    return receiver, softspoken.OtSender(choices, selected_keys, receiver.level_sums), ~choices


def test_softspoken_rows_differ_by_the_secret_where_the_choice_is_one():
    (receiver, sender, secret), observed = create_softspoken_pair(), []
    for _ in range(2):
        choices, t, corrections = receiver.extend_batch()
        q, other = sender.extend_batch(corrections)
        assert np.array_equal(unpack_bits(q ^ t), choices[:, None] & secret)
        assert (unpack_bits(q ^ other) == secret).all()
        # Corrections are independent of the choices. The bound is seven standard deviations.
        in_order = unpack_bits(corrections).reshape(31, -1, 64).swapaxes(1, 2).reshape(31, -1)
        for bits in (choices[None], in_order, in_order ^ choices):
            assert np.abs(bits.mean(axis=1) - 0.5).max() < 0.01
        observed.append(t)
    assert are_rows_distinct(np.stack(observed))


def test_softspoken_sender_lacks_one_stream_per_tree():
    receiver, sender, secret = create_softspoken_pair()
    receiver_blocks, sender_blocks = (
        [stream.update(bytes(16)) for stream in endpoint._streams]
        for endpoint in (receiver, sender)
    )
    assert len(set(receiver_blocks)) == 512
    missing_indices = [
        index for index, block in enumerate(receiver_blocks) if block not in sender_blocks
    ]
    assert missing_indices == list(16 * np.arange(32) + secret.reshape(32, 4) @ [1, 2, 4, 8])
