import pytest

from preflight._data.records import Records


def records_of(first_reads_s, later_reads_s):
    records = Records()
    records.first_reads_s = first_reads_s
    records.described, records.read_s = len(first_reads_s + later_reads_s), sum(first_reads_s + later_reads_s)
    return records


def test_a_readers_first_read_is_no_part_of_the_pace():
    assert records_of([5.0, 5.0], [0.001] * 50).sample_s == pytest.approx(0.001)


def test_nor_is_that_of_another_ranks_reader():
    records = records_of([5.0], [0.001] * 50)
    records.absorb(records_of([5.0], [0.003] * 50))
    assert records.sample_s == pytest.approx(0.002)


def test_first_reads_give_the_pace_where_there_are_no_others():
    assert records_of([4.0, 6.0], []).sample_s == pytest.approx(5.0)
