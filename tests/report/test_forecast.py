import pytest

from preflight._report.forecast import gpu_table

GIB = 2**30


@pytest.mark.parametrize(
    ("peak_gib", "said"), [(40, "50% used"), (76, "95% used: too close to call"), (81, "does not fit")]
)
def test_the_table_of_gpus_tells_a_close_call_from_a_fit(peak_gib, said):
    second = {"low": 0.9, "expected": 1.0, "high": 1.2}
    gpu = {"name": "h100", "memory_gib": 80, "room_bytes": 72 * GIB, "step_s": second, "total_s": second}
    [row] = gpu_table({"gpu": "h100", "gpus": [gpu]}, {"peak_bytes": peak_gib * GIB})
    assert row["memory"] == said and bool(row["total"]) == (peak_gib <= 80)
