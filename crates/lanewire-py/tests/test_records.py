"""Views of some fields of a record array, which must leave the other fields alone."""

import pickle

import lanewire
import numpy
import pytest
from support import move, ranks

SECRET = 0x77777777
PACKED = numpy.dtype([("x", "i4"), ("y", "i4"), ("z", "i4")])
# Without `y`, this looks like a C struct with padding.
ALIGNED = numpy.dtype([("x", "i4"), ("y", "i4"), ("z", "f8")], align=True)
# NumPy has no buffer format for dates.
DATED = numpy.dtype([("x", "i4"), ("y", "i4"), ("z", "i4"), ("when", "M8[s]")])

VIEWS = {
    "whole": lambda records: records[["x", "z"]],
    "reordered": lambda records: records[["z", "x"]],
    "strided": lambda records: records[["x", "z"]][::2],
    "reversed": lambda records: records[::-1][["x", "z"]],
    "memoryview": lambda records: memoryview(records[["x", "z"]]),
    "pickle": lambda records: pickle.PickleBuffer(records[["x", "z"]]),
    "raw": lambda records: pickle.PickleBuffer(records[["x", "z"]]).raw(),
    "cast": lambda records: pickle.PickleBuffer(
        memoryview(records[["x", "z"]]).cast("B")
    ),
    "dated": lambda records: records[[n for n in records.dtype.names if n != "y"]],
}


def records(dtype, first, y, count=6):
    values = numpy.zeros(count * dtype.itemsize, "u1").view(dtype)
    values["x"], values["y"], values["z"] = numpy.arange(count) + first, y, first
    return values


def nbytes(view):
    return getattr(view, "nbytes", None) or memoryview(view).nbytes


def leaks(payload):
    return b"\x77" in bytes(payload)


@pytest.mark.parametrize("dtype", [PACKED, ALIGNED, DATED], ids=str)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_messages_neither_carry_nor_overwrite_other_fields(pair, dtype, view):
    source, target = records(dtype, 1, SECRET).copy(), records(dtype, 0, 42).copy()
    pair.alice.send(pair.to_bob, 1, view(source))
    payload = pair.bob.recv_payload(1)[1]
    assert payload.nbytes == nbytes(view(source)) and not leaks(payload)

    move(pair, view(source), view(target))
    pair.alice.send(pair.to_bob, 1, view(target))
    assert pair.bob.recv_payload(1)[1] == payload and (target["z"][::2] == 1).all()
    assert (target["y"] == 42).all()


def test_a_field_that_is_written_during_a_receive_keeps_its_value(pair):
    target = records(PACKED, 0, 0)
    receive = pair.bob.start_recv(1, target[["x", "z"]])
    target["y"] = 42
    pair.alice.send(pair.to_bob, 1, records(PACKED, 1, SECRET))
    receive.wait()
    assert target[0].tolist() == (1, 42, 1)


@pytest.mark.parametrize(
    "view",
    [
        lambda values: values[["x", "z"]][0],
        lambda values: values.view([("pair", PACKED, 2)]).view(
            [("pair", PACKED[["x", "z"]], 2)]
        ),
    ],
    ids=["one record", "nested"],
)
def test_other_kinds_of_views_hide_their_fields_too(pair, view):
    pair.alice.send(pair.to_bob, 1, view(records(PACKED, 1, SECRET).copy()))
    payload = pair.bob.recv_payload(1)[1]
    assert bytes(payload[:12]) == numpy.array([1, 0, 1], "i4").tobytes()
    assert not leaks(payload)


def test_active_messages_and_replies_hide_other_fields(pair):
    view = records(PACKED, 1, SECRET)[["x", "z"]]
    seen = []
    pair.bob.on_message(1, lambda m: (seen.append(bytes(m.payload)), m.reply(view)))
    call = pair.alice.start_call(pair.to_bob, 1, view)
    while not call.test():
        pair.bob.progress()
    assert bytes(call.wait().payload) == seen[0] == records(PACKED, 1, 0).tobytes()


def test_puts_and_gets_leave_other_fields_alone(pair):
    exposed = records(PACKED, 0, 0)
    with pair.bob.context.register(exposed) as region:
        remote = lanewire.Remote(pair.to_bob, region.key())
        pair.alice.put(remote, records(PACKED, 1, SECRET)[["x", "z"]])
        assert exposed[0].tolist() == (1, 0, 1)
        pair.alice.get(remote, (target := records(PACKED, 0, 42))[["x", "z"]])
        assert target[0].tolist() == (1, 42, 1)


def test_collectives_leave_other_fields_alone(context):
    def program(job):
        world, own = job.world(), records(PACKED, job.rank + 1, SECRET + job.rank, 2)
        gathered, exchanged = records(PACKED, 0, 42, 4), records(PACKED, 0, 42, 2)
        world.allgather(own[["x", "z"]], gathered[["x", "z"]])
        world.all_to_all(own[["x", "z"]], exchanged[["x", "z"]])
        world.broadcast(own[["x", "z"]], 0)
        assert gathered.tolist() == [(1, 42, 1), (2, 42, 1), (2, 42, 2), (3, 42, 2)]
        assert exchanged[["y", "z"]].tolist() == [(42, 1), (42, 2)]
        assert own[0].tolist() == (1, SECRET + job.rank, 1)

    ranks(context, 2, program)


@pytest.mark.parametrize("dtype", [PACKED, ALIGNED], ids=str)
def test_what_needs_the_memory_itself_refuses_a_view(pair, dtype):
    view = records(dtype, 1, SECRET).copy()[["x", "z"]]
    with pytest.raises(BufferError, match="view of some fields"):
        pair.bob.context.register(view)
    with pytest.raises(BufferError, match="view of some fields"):
        pair.bob.context.register(pickle.PickleBuffer(view))
    with pytest.raises(BufferError, match="view of some fields"):
        pair.bob.plan().queue().recv(1, view)
    with (
        lanewire.Job.from_env() as job,
        pytest.raises(BufferError, match="some fields"),
    ):
        job.world().torus(lanewire.Grid.balanced(1, periodic=[True])).halo(view)


def test_records_with_padding_are_used_in_place(context):
    padded = numpy.zeros(4, numpy.dtype([("x", "u1"), ("z", "f8")], align=True))
    for whole in (padded, padded[1:], numpy.frombuffer(bytearray(32), padded.dtype)):
        with context.register(whole) as region:
            region.memory[0] = 5
        assert whole["x"][0] == 5


def test_padded_records_inside_other_records_are_used_in_place(context):
    padded = ALIGNED[["x", "z"]]
    outer = numpy.zeros(2, [("n", "i8"), ("padded", padded, 4), ("full", ALIGNED, 4)])
    with context.register(outer["padded"][1]) as region:
        region.memory[0] = 5
    assert outer["padded"]["x"][1, 0] == 5
    with pytest.raises(BufferError, match="is a view of some fields"):
        context.register(outer["full"][1][["x", "z"]])


def test_padded_records_over_an_array_of_bytes_get_advice_that_works(context):
    padded, raw = ALIGNED[["x", "z"]], numpy.zeros(64, "u1")
    for ambiguous in (numpy.frombuffer(raw, padded), numpy.ndarray(4, padded, raw)):
        with pytest.raises(BufferError, match=r"numpy.frombuffer\(array.data, dtype\)"):
            context.register(ambiguous)
    with context.register(numpy.frombuffer(raw.data, padded)) as region:
        region.memory[0] = 5
    assert raw[0] == 5
    with pytest.raises(BufferError, match="is a view of some fields"):
        context.register(numpy.frombuffer(raw.data, ALIGNED)[["x", "z"]])


def test_a_pickle_buffer_that_hides_objects_is_refused(pair):
    view = numpy.zeros(2, [("x", "i8"), ("y", "O"), ("z", "i8")])[["x", "z"]]
    with pytest.raises(TypeError, match="Python objects"):
        pair.alice.send(pair.to_bob, 1, pickle.PickleBuffer(view))
    with pytest.raises(TypeError, match="Python objects"):
        pair.bob.recv(1, pickle.PickleBuffer(view).raw())


def test_raw_bytes_are_sliced_only_if_they_hide_no_field(pair):
    values = records(PACKED, 1, SECRET)
    raw = pickle.PickleBuffer(values[["x", "z"]]).raw()
    for part in (raw[4:], raw[::-1]):
        with pytest.raises(BufferError, match="would carry the other fields"):
            pair.alice.send(pair.to_bob, 1, part)
    pair.alice.send(pair.to_bob, 1, pickle.PickleBuffer(values).raw()[4:])
    assert pair.bob.recv_payload(1)[1] == values.tobytes()[4:]
