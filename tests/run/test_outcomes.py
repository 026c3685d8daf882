"""Outputs, limits on them, and repeated runs."""

import itertools

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from clusterctl.model.launch import OUTPUT_LIMIT_BYTES
from clusterctl.model.records import HostOutcome
from clusterctl.plan.run import RunAction
from clusterctl.plan.verb import Done
from clusterctl.run.outcomes import parse_outputs

SPEEDS = "'case $HOST in n2) x=2;; n3) x=9.5;; *) x=10;; esac; echo gbps=$x > $CLUSTERCTL_OUTPUT'"


def test_outputs_reach_later_steps_on_their_own_host_as_text(play):
    first, second = play("""
        steps:
          - name: write
            shell: 'printf "%s\\n" "who=$HOST" "text={{ 7 * 7 }} \\$(false)" "n=3.5" > $CLUSTERCTL_OUTPUT'
          - name: read
            shell: 'echo "got=$CLUSTERCTL_OUT_WHO $CLUSTERCTL_OUT_text" >> $CLUSTERCTL_OUTPUT'
    """).steps
    assert [each.figures for each in first.outcomes] == [{"n": 3.5}] * 3
    assert second.outcomes[1].outputs == {"got": "n2 {{ 7 * 7 }} $(false)"}


@pytest.mark.parametrize(
    ("limits", "failed", "message"),
    [
        ("{min: 2, max: 10}", [], None),
        ("{min: 9.6}", ["n2", "n3"], "n3: gbps: 9.5 (must be at least 9.6)"),
        ("{max: 9.5}", ["n1"], "Passed: n[2-3]."),
        (
            "{min: 90% of the median host}",
            ["n2"],
            "n2: gbps: 2 (must be at least 90% of the median host, which is 8.55)",
        ),
    ],
)
def test_limits(play, limits, failed, message):
    (step,) = play(f"steps: [{{name: s, expect: {{gbps: {limits}}}, shell: {SPEEDS}}}]").steps
    assert [each.host for each in step.outcomes if each.status == "failed"] == failed
    assert all(check.passed for check in step.checks) == (step.status == "ok") == (not failed)
    assert message in step.error.splitlines() if failed else step.checks


@pytest.mark.parametrize(
    ("shell", "ranks", "message"),
    [
        ("true", 1, "gbps was not written"),
        ("echo gbps=nan", 1, "gbps is 'nan', which is not a plain number"),
        ("echo gbps 3", 1, "line 1 of $CLUSTERCTL_OUTPUT is not name=value"),
        ("yes gbps=3 | head -c 70000 || :", 1, "over the size limit of 64K"),
        ("echo gbps=$((3 - 3 * RANK))", 2, "its ranks wrote different values for gbps"),
    ],
)
def test_what_cannot_be_judged_fails(play, shell, ranks, message):
    text = f"""
        steps:
          - name: s
            ranks: {{per_host: {ranks}}}
            expect: {{gbps: {{min: 1}}}}
            shell: '({shell}) > $CLUSTERCTL_OUTPUT'
    """
    (step,) = play(text, "n1").steps
    assert step.status == "failed"
    assert message in step.error


@pytest.mark.parametrize(
    ("key", "after"), [("drop_failed", "next ok n1,n3"), ("always", "next skipped n1,n2,n3")]
)
def test_each_host_is_compared_with_the_others_once_all_have_run(play, key, after):
    ran = play(f"""
        steps:
          - name: s
            each_host: true
            {key}: true
            expect: {{gbps: {{min: 90% of the median host}}}}
            shell: {SPEEDS}
          - {{name: next, run: ["true"]}}
    """)
    assert ran.brief == ["s ok n1", "s failed n2", "s ok n3", after]
    assert [step.checks[0].passed for step in ran.steps[:3]] == [True, False, True]
    assert "FAIL s: gbps: 2 (must be at least 90% of the median host, which is 8.55) on n2" in ran.said


def test_one_host_is_not_passed_against_itself(play):
    (step,) = play(
        f"steps: [{{name: s, expect: {{gbps: {{min: 90% of the median host}}}}, shell: {SPEEDS}}}]", "n2"
    ).steps
    assert step.checks == ()
    assert "was not compared with the median host" in step.warnings[0]


def test_repeats_count_failures_and_keep_the_minimum_and_median(play, tmp_path):
    ran = play("""
        steps:
          - name: s
            repeat_for: 3s
            shell: |
              echo >> $DIR/$HOST; n=$(wc -l < $DIR/$HOST)
              [ $HOST/$n != n2/1 ]
              echo n=$n > $CLUSTERCTL_OUTPUT
    """)
    (step,) = ran.steps
    runs = len((tmp_path / "n1").read_text())
    assert runs > 1
    assert [(each.runs, each.failures) for each in step.outcomes] == [(runs, 0), (runs, 1), (runs, 0)]
    assert (step.outcomes[0].minimum["n"], step.outcomes[0].figures["n"]) == (1, (runs + 1) / 2)
    assert step.error == f"n2: 1 of {runs} runs failed, first with: exit code 1\nPassed: n[1,3]."
    assert f"n2: {runs} runs, 1 failed; n: minimum 2, median" in ran.said


def test_repeating_stops_when_nothing_ever_passes(play):
    (step,) = play('steps: [{name: s, repeat_for: 1h, run: ["false"]}]', "n1").steps
    assert (step.outcomes[0].runs, step.outcomes[0].failures) == (10, 10)


def test_a_group_repeats_as_a_whole(play):
    ran = play(
        'steps: [{name: g, repeat_for: 2s, steps: [{name: a, run: ["true"]}, {name: b, run: ["true"]}]}]',
        "n1",
    )
    rounds = len(ran.steps) // 2
    assert rounds > 1
    assert ran.brief == ["a ok n1", "b ok n1"] * rounds
    assert f"b on n1: {rounds} runs, 0 failed" in ran.steps[-1].messages[-1]
    assert ran.steps[-1].messages[-1] in ran.said


@seed(15)
@given(
    st.dictionaries(
        st.from_regex(r"[a-z_][a-z0-9_]{0,8}", fullmatch=True), st.text("a=#'\" é$1").map(str.strip)
    ),
    st.sampled_from(["{}={}\n", "{}={}\r\n", "\n# note\n export {} = {} \n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_outputs_read_back(outputs, form, encoding):
    assert parse_outputs("".join(form.format(*each) for each in outputs.items()).encode(encoding)) == outputs


@seed(15)
@given(st.binary(max_size=40) | st.just(b"a=1\n" * OUTPUT_LIMIT_BYTES))
def test_any_bytes_give_usable_variables_or_a_message(data):
    try:
        outputs = parse_outputs(data)
    except ValueError as error:
        assert "$CLUSTERCTL_OUTPUT" in str(error)
    else:
        assert all(key.isascii() and "\0" not in value for key, value in outputs.items())


def test_under_each_host_a_limit_may_depend_on_the_host(play):
    limit = "{{ 1 if host.name == 'n2' else 9.8 }}"
    text = f"""steps: [{{name: s, each_host: true, expect: {{gbps: {{min: "{limit}"}}}}, shell: {SPEEDS}}}]"""
    assert play(text).brief == ["s ok n1", "s ok n2", "s failed n3"]


def test_a_password_of_digits_is_no_figure(play):
    text = "steps: [{name: s, shell: 'printf \"db_password=20481024\\ntests_pass=17\" > $CLUSTERCTL_OUTPUT'}]"
    (step,) = play(text, "n1").steps
    assert step.outcomes[0].figures == {"tests_pass": 17}
    assert "20481024" not in repr(step)


def test_each_repeated_host_has_its_own_time(play):
    text = """
        steps:
          - name: s
            repeat_for: 1ms
            expect: {duration_s: {max: 150% of the median host}}
            shell: '[ $HOST != n2 ] || sleep 4'
    """
    (step,) = play(text).steps
    assert [each.status for each in step.outcomes] == ["ok", "failed", "ok"]


def test_the_hosts_of_one_job_have_no_median_time(play):
    keys = "repeat_for: 1ms, ranks: {per_host: 1}, bind: none, expect: {duration_s: {max: 150% of median}}"
    (step,) = play(f"steps: [{{name: s, {keys}, run: ['true']}}]").steps
    assert "there is no median host" in step.error


def test_a_median_of_zero_is_pointed_out(play):
    text = "steps: [{name: s, expect: {x: {min: 90% of median}}, shell: 'echo x=0 > $CLUSTERCTL_OUTPUT'}]"
    assert "x is 0 on the median host" in play(text).said


def test_a_step_that_skips_itself_is_not_repeated(play, monkeypatch):
    monkeypatch.setattr(RunAction, "execute", lambda *_: Done("skipped", "no torch"))
    (step,) = play("steps: [{name: s, repeat_for: 1h, run: [x]}]").steps
    assert (step.status, step.error, step.outcomes) == ("skipped", "no torch", ())


@pytest.mark.parametrize("hosts", [(), ("n1", "n2")])
def test_a_good_last_run_does_not_clear_the_hosts_of_a_failure_that_names_none(play, monkeypatch, hosts):
    wrong = Done("failed", "wrong data", outcomes=tuple(HostOutcome(each, "stopped") for each in hosts))
    runs = itertools.chain([wrong], itertools.repeat(Done("ok")))
    monkeypatch.setattr(RunAction, "execute", lambda *_: next(runs))
    ran = play("steps: [{name: s, repeat_for: 1s, run: [x]}]", "n[1-2]")
    (step,) = ran.steps
    assert (step.error, [each.status for each in step.outcomes]) == ("wrong data", ["stopped"] * 2)
    assert f"n[1-2]: 1 of {step.outcomes[0].runs} runs failed with no one host to blame" in ran.said


@pytest.mark.parametrize(
    "repeated",
    ["repeat_for: 3s, {}", "repeat_for: 3s, each_host: true, parallel: all, steps: [{{name: a, {}}}]"],
)
def test_a_figure_that_is_missing_in_one_run_fails_its_host(play, repeated):
    shell = "[ $HOST = n2 ] && mkdir $DIR/once || echo x=5 > $CLUSTERCTL_OUTPUT"
    keys = repeated.format(f"expect: {{x: {{min: 90% of median}}}}, shell: '{shell}'")
    (failed,) = (step for step in play(f"steps: [{{name: s, {keys}}}]").steps if step.status == "failed")
    assert failed.error.startswith("n2: ")
    assert "x was not written" in failed.error


def test_a_plain_limit_on_the_time_of_each_run(play):
    text = (
        "steps: [{name: s, repeat_for: 1ms, expect: {duration_s: {min: 0.5, max: 600}}, run: [sleep, '0.5']}]"
    )
    assert play(text, "n1").brief == ["s ok n1"]
    assert "duration_s: " in play(text.replace("600", "0.5"), "n1").steps[0].error
