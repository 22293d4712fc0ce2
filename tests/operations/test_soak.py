from benchmarks.soak import soak
from benchmarks.soak_traffic import SHARES


def test_mixed_traffic_is_unchanged_by_a_kill_and_a_freeze(tiny_model):
    report = soak(tiny_model, requests=120, faults=2)
    assert report.problems == []
    assert report.counts["resubmissions"] > 0
    assert all(report.counts[f"requests: {kind}"] for kind in SHARES)
