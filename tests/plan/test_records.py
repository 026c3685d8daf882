from clusterctl.plan.records import MAX_FULL_RANKS, thinned
from clusterctl.store import codec
from tests.plan.planning import plan, ranks

JOB = """
    env: {LONG: "{{ 'x' * 2000 }}", OWN: "{{ host.name if host.name == 'n7' else 'same' }}"}
    steps: [{name: s, ranks: {per_host: 8}, run: [python3, train.py]}]
"""


def test_the_record_of_a_large_job_is_small_and_keeps_what_differs(tmp_path):
    whole = ranks(plan(tmp_path, JOB, hosts="n[1-512]")[0])
    kept = thinned(whole)
    assert len(codec.dumps(kept)) < len(codec.dumps(whole)) / 8
    for full, thin in zip(whole, kept, strict=True):
        model = kept[thin.local_rank]
        assert (thin.rank, thin.host, thin.argv or model.argv) == (full.rank, full.host, full.argv)
        assert {**model.env, **thin.env, "RANK": str(thin.rank)} == full.env


def test_the_record_of_a_small_job_is_whole(tmp_path):
    whole = ranks(plan(tmp_path, JOB, hosts=f"n[1-{MAX_FULL_RANKS // 8}]")[0])
    assert thinned(whole) == whole
