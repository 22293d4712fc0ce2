from benchmarks.soak import soak, write_fine_tune
from benchmarks.soak_traffic import SHARES
from tests.support.forked import ForkedService


def test_tenants_traffic_is_unchanged_by_a_kill_a_freeze_reloads_and_a_rollout(tiny_model, tmp_path):
    report = soak(tiny_model, write_fine_tune(tmp_path), requests=120, faults=2, service=ForkedService)
    assert report.problems == []
    assert report.counts["resubmissions"] > 0 and report.counts["refused by a quota"] > 0
    assert report.counts["rollout: by the old weights"] and report.counts["rollout: by the new weights"]
    assert all(report.counts[f"requests: {kind}"] for kind in SHARES)
