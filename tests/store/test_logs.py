import time
import tracemalloc
from itertools import groupby

from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.model.launch import Output
from clusterctl.store.logs import LogTail, LogWriter

outputs = st.builds(
    Output,
    st.sampled_from(["n1", "a b", "节点", "%41", ""]),
    st.none() | st.integers(0, 9999),
    st.sampled_from(["stdout", "stderr"]),
    st.lists(st.sampled_from([b"\n", b"\r", b"\xff\x00", b"n9 7 stderr| ", b"x"]), min_size=1).map(b"".join),
)


def by_source(items):
    groups = groupby(items, lambda each: (each.host, each.rank, each.stream))
    return [(source, b"".join(each.data for each in group)) for source, group in groups]


def write(path, items):
    with LogWriter(path) as log:
        for each in items:
            log.write(each)


@settings(max_examples=60)
@given(st.lists(outputs, max_size=6))
def test_every_byte_keeps_its_host_rank_and_stream(tmp_path_factory, items):
    write(path := tmp_path_factory.mktemp("log") / "0.log", items)
    assert by_source(LogTail(path)) == by_source(items)


def test_a_reader_goes_on_where_it_stopped_and_waits_for_a_half_written_line(tmp_path):
    reader = LogTail(path := tmp_path / "0.log")
    assert list(reader) == []
    path.write_bytes(b"n1 0 stdout| one\nn1 0 std")
    assert [each.data for each in reader] == [b"one\n"]
    path.write_bytes(b"n1 0 stdout| one\nn1 0 stderr| two\n")
    assert list(reader) == [Output("n1", 0, "stderr", b"two\n")]


def test_a_huge_line_is_read_in_pieces(tmp_path):
    size = 32 << 20
    write(path := tmp_path / "0.log", [Output("n1", 3, "stderr", b"x" * size)])
    tracemalloc.start()
    try:
        assert sum(len(each.data) for each in LogTail(path) if each.rank == 3) == size
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 50), st.booleans()), max_size=20))
def test_each_line_has_its_time_however_often_the_log_is_read(tmp_path_factory, writes):
    path = tmp_path_factory.mktemp("log") / "0.log"
    reader, read, wanted = LogTail(path), [], []
    with LogWriter(path) as writer:
        for lines, second, then_read in writes:
            writer.write(Output("n1", 0, "stdout", b"x\n" * lines, 1e9 + second))
            wanted += [1e9 + second] * lines
            read += reader if then_read else ()
    assert [line.at for line in (*read, *reader)] == wanted


@given(st.none() | st.binary(max_size=70))
def test_missing_or_damaged_times_cost_no_line_and_give_no_impossible_time(tmp_path_factory, times):
    path = tmp_path_factory.mktemp("log") / "0.log"
    path.write_bytes(b"n1 0 stdout| a\n" * 3)
    if times is not None:
        path.with_suffix(".times").write_bytes(bytes(8) + times)
    lines = list(LogTail(path))
    assert [line.data for line in lines] == [b"a\n"] * 3
    assert all(line.at is None or time.localtime(line.at) for line in lines)
