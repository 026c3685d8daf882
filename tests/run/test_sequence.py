"""Which steps run, where, and how often."""

import threading

from tests.support import wait_until


def test_a_failed_step_names_every_failing_host_and_those_that_passed(play):
    text = """
        steps:
          - name: s
            shell: 'case $HOST in n2|n4) echo ecc errors >&2; exit 4;; n5) kill -SEGV $$;; esac'
    """
    (step,) = play(text, "n[1-5]").steps
    assert sorted(step.error.splitlines()) == [
        "Passed: n[1,3].",
        "n5: killed by SIGSEGV",
        "n[2,4]: exit code 4: ecc errors",
    ]
    assert [each.status for each in step.outcomes] == ["ok", "failed", "ok", "failed", "failed"]


def test_only_the_first_failure_of_a_job_counts_against_its_host(play):
    text = """
        steps:
          - {name: job, ranks: {per_host: 1}, drop_failed: true, shell: '[ $HOST != n2 ] && exec sleep 600'}
          - {name: next, ranks: {per_host: 1}, shell: 'echo place=$RANK/$WORLD_SIZE > $CLUSTERCTL_OUTPUT'}
    """
    job, after = play(text).steps
    assert [each.status for each in job.outcomes] == ["stopped", "failed", "stopped"]
    assert {each.host: each.outputs["place"] for each in after.outcomes} == {"n1": "0/2", "n3": "1/2"}


def test_dropped_hosts_sit_out_all_but_always_steps(play):
    ran = play("""
        steps:
          - {name: check, drop_failed: true, shell: '[ $HOST != n1 ]'}
          - {name: first, when: "{{ host.index == 0 }}", run: ["true"]}
          - {name: alone, each_host: true, drop_failed: true, shell: '[ $HOST != n2 ]'}
          - {name: named, hosts: n2, run: ["true"]}
          - {name: rest, run: ["true"]}
          - {name: logs, always: true, run: ["true"]}
    """)
    assert ran.brief == [
        "check failed n1,n2,n3",
        "first ok n2",
        *["alone skipped", "alone failed n2", "alone ok n3"],
        "named skipped",
        "rest ok n3",
        "logs ok n1,n2,n3",
    ]
    assert ran.steps[0].dropped == ("n1",)
    assert ran.steps[5].error == "its hosts failed earlier: n2"


def test_always_follows_a_failure_also_from_inside_a_group(play):
    text = """
        steps:
          - {name: bad, run: ["false"]}
          - name: group
            steps: [{name: never, run: ["true"]}, {name: inner, always: true, run: ["true"]}]
          - name: cleanup
            always: true
            steps: [{name: one, run: ["false"]}, {name: two, run: ["true"]}]
          - {name: last, run: ["true"]}
    """
    statuses = [step.status for step in play(text, "n1").steps]
    assert statuses == ["failed", "skipped", "ok", "failed", "skipped", "skipped"]


def test_a_cancel_gives_the_grace_and_then_runs_always_steps(play, tmp_path):
    cancel = threading.Event()
    waiter = threading.Thread(target=lambda: wait_until((tmp_path / "up").exists) and cancel.set())
    waiter.start()
    text = """
        stop: {signal: sigusr1, grace: 60s}
        steps:
          - name: job
            retries: 3
            shell: |
              trap 'echo saved > $DIR/checkpoint; exit 1' USR1
              touch $DIR/up
              while :; do sleep 0.1 || :; done
          - {name: never, run: ["true"]}
          - {name: save, always: true, shell: 'grep saved $DIR/checkpoint'}
    """
    ran = play(text, "n1", cancel=cancel)
    waiter.join()
    assert ran.brief == ["job failed n1", "never skipped n1", "save ok n1"]
    assert (ran.steps[0].error_kind, ran.steps[0].attempts) == ("interrupted", 1)


def test_parallel_hosts_run_at_once_and_no_more_than_allowed(play):
    ran = play(
        """
        timeout: 60s
        steps:
          - name: meet
            each_host: true
            parallel: all
            shell: 'touch $DIR/at-$HOST; until [ $(ls $DIR/at-* | wc -l) = 4 ]; do sleep 0.05; done'
          - name: pairs
            each_host: true
            parallel: 2
            steps:
              - {name: in, shell: 'mkdir -p $DIR/in; touch $DIR/in/$HOST; sleep 0.2'}
              - {name: out, shell: '[ $(ls $DIR/in | wc -l) -le 2 ]; rm $DIR/in/$HOST'}
        """,
        "n[1-4]",
    )
    assert [step.status for step in ran.steps] == ["ok"] * 12


def test_a_failure_starts_no_further_host(play):
    text = "steps: [{name: s, each_host: true, shell: '[ $HOST != n2 ]'}]"
    assert play(text).brief == ["s ok n1", "s failed n2", "s skipped n3"]


def test_a_host_that_keeps_failing_is_replaced_here_and_in_later_steps(play, tmp_path):
    text = """
        hosts: n[1-3]
        steps:
          - name: job
            ranks: {per_host: 1}
            retries: {count: 3, delay: 0, spares: "n[4-5]"}
            shell: |
              [ $HOST != n2 ]
              echo seen=$RANK,$TORCHELASTIC_RESTART_COUNT,$TORCHELASTIC_MAX_RESTARTS,$CLUSTERCTL_ATTEMPT \\
                > $CLUSTERCTL_OUTPUT
          - {name: next, run: ["true"]}
          - {name: named, hosts: n2, run: ["true"]}
          - {name: logs, always: true, run: ["true"]}
    """
    ran = play(text, None, dead=["n4"])
    assert ran.brief == ["job ok n1,n5,n3", "next ok n1,n5,n3", "named ok n2", "logs ok n1,n2,n5,n3"]
    (made,) = ran.steps[0].replacements
    assert (made.attempt, made.host, made.spare) == (3, "n2", "n5")
    assert made.reason == "it failed twice in a row: rank 1: exit code 1"
    assert ran.steps[0].outcomes[1].outputs == {"seen": "1,2,3,3"}
    assert "the spare n4 cannot be used" in ran.said


def test_spares_among_all_hosts_wait_and_a_group_restarts_on_one(play):
    text = """
        steps:
          - name: job
            retries: {count: 2, delay: 0, spares: "n[3-5]"}
            steps:
              - {name: announce, hosts: n1, run: [id]}
              - {name: prepare, shell: 'touch $DIR/$HOST'}
              - {name: train, shell: 'ls $DIR/$HOST; [ $HOST != n2 ]'}
    """
    ran = play(text, None)
    assert ran.brief == ["announce ok n1", "prepare ok n1,n2", "train failed n1,n2"] * 2 + [
        "announce ok n1",
        "prepare ok n1,n3",
        "train ok n1,n3",
    ]
    assert [each.spare for each in ran.steps[-1].replacements] == ["n3"]


def test_a_failure_on_every_host_uses_no_spare(play):
    (step,) = play('steps: [{name: s, retries: {count: 3, delay: 0, spares: n5}, run: ["false"]}]').steps
    assert (step.status, step.attempts, step.replacements) == ("failed", 4, ())


def test_an_exclusive_step_on_a_busy_host_is_busy_and_measures_nothing(play, agents):
    text = "steps: [{name: s, exclusive: true, repeat_for: 1h, shell: 'touch $DIR/ran'}]"
    with agents.fleet("n1", run_id="other").exclusive(["n1"]):
        (step,) = play(text, "n1").steps
    assert (step.status, step.error_kind, step.outcomes) == ("failed", "busy", ())
    assert "in use by run other" in step.error


def test_a_step_whose_hosts_are_all_unreachable_is_skipped(play):
    text = 'steps: [{name: a, run: ["true"]}, {name: b, hosts: n3, run: ["true"]}]'
    ran = play(text, dead=["n3"], skip_unreachable=True)
    assert ran.brief == ["a ok n1,n2", "b skipped"]
    assert ran.steps[1].error == "its hosts were left out: n3"
    assert "left out n3: " in ran.said


def test_cells_keep_their_identity_when_a_matrix_key_looks_secret(play):
    text = """
        steps:
          - {name: a, matrix: {pass: [forward, backward]}, env: {PASS: "{{ matrix.pass }}"}, run: [id]}
          - {name: b, matrix: {token: [first-secret, other-secret]}, run: [echo, "{{ matrix.token }}"]}
    """
    steps = play(text, "n1").steps
    assert [step.matrix["pass"] for step in steps[:2]] == ["forward", "backward"]
    assert steps[2].matrix != steps[3].matrix
    assert "-secret" not in repr(steps)


def test_a_host_that_was_excluded_is_no_spare(play):
    text = "steps: [{name: job, retries: {count: 2, delay: 0, spares: 'n[4-5]'}, shell: '[ $HOST != n2 ]'}]"
    assert play(text, "n[1-4]!N4").brief == ["job ok n1,n5,n3"]


def test_an_exclusion_alone_adds_no_host(play):
    text = """
        hosts: n[1-3]
        steps:
          - {name: a, run: ["true"]}
          - {name: b, hosts: "!n1", run: ["true"]}
          - {name: c, hosts: "n[2,4]", run: ["true"]}
    """
    assert play(text, "!n2").brief == ["a ok n1,n3", "b ok n3", "c ok n4"]


def test_steps_after_a_cancel_are_not_said_to_follow_a_failure(play, tmp_path):
    cancel = threading.Event()
    waiter = threading.Thread(target=lambda: (wait_until((tmp_path / "up").exists), cancel.set()))
    waiter.start()
    text = "steps: [{name: a, shell: 'touch $DIR/up; exec sleep 600'}, {name: b, run: ['true']}]"
    steps = play(text, "n1", cancel=cancel).steps
    waiter.join()
    assert (steps[1].status, steps[1].error) == ("skipped", "interrupted")
