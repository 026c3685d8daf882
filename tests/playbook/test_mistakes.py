"""A mistake is reported with its line, its cause and what to try."""

import resource

import pytest

from clusterctl.model.errors import InputError
from clusterctl.plan.offline import rehearse
from clusterctl.run.run import load
from tests.plan.planning import plan, write
from tests.support import clusterctl

HEAD = "vars: {size: 1G}\nsteps:\n  - name: s\n"  # what follows starts on line 4
RUN = HEAD + "    run: [x]\n"  # and here on line 5

MISTAKES = [
    ("", 1, "a playbook is a mapping", "clusterctl init"),
    ("version: 2\n" + RUN, 1, "version 1, not 2", ""),
    ("step: []\n", 1, "unknown key 'step'", "'steps'"),
    ("name: x\n", 1, "'steps' is missing", "add the key"),
    ("steps: []\n", 1, "at least one step", "- name"),
    ("steps:\n  - run: [x]\n", 2, "'name' is missing", "add the key"),
    ("steps:\n  - echo\n", 2, "a step is a mapping", "- name"),
    (HEAD, 3, "no verb", "run, shell"),
    (HEAD + "    rnu: [x]\n", 4, "unknown key 'rnu'", "'run'"),
    (HEAD + "    run: echo hi\n", 4, "a list of words", "`shell`"),
    (HEAD + "    run: []\n", 4, "the command is empty", ""),
    (HEAD + "    shell: [a]\n", 4, "expected text", ""),
    (HEAD + "\trun: [x]\n", 4, "indented with a tab", "spaces"),
    (HEAD + "    run: [echo, {{ vars.size }}]\n", 4, "plain text", "needs quotes"),
    (HEAD + '    run: [echo, "open]\n    cwd: x\n', 4, "not valid YAML", ""),
    (HEAD + '    run: ["{{ vars.szie }}"]\n', 4, "'vars.szie' is not defined", "'size'"),
    (HEAD + '    run: ["{{ size }}"]\n', 4, "'size' is not defined", "vars.size"),
    (HEAD + '    run: ["{{ matrix.a }}"]\n', 4, "'matrix' is not defined", "a step that has one"),
    (HEAD + '    run: ["{{ rank.locl }}"]\n', 4, "'rank.locl'", "'local'"),
    (HEAD + '    run: ["{{ vars.size | nope }}"]\n', 4, "No filter named 'nope'", ""),
    (HEAD + '    run: ["{{ vars.size "]\n', 4, "bad template", ""),
    (HEAD + '    run: ["{{ vars[vars.size] }}"]\n', 4, "'1G' is not defined", "choose from size"),
    (HEAD + '    run: ["{{ 1 / 0 }}"]\n', 4, "division by zero", ""),
    (HEAD + '    run: ["{{ vars.size.__class__ }}"]\n', 4, "unsafe", ""),
    (HEAD + '    run: ["x{{ [1, 2] }}"]\n', 4, "cannot be written as text", ""),
    (HEAD + '    run: ["a\\0b"]\n', 4, "NUL", ""),
    (RUN + "    run: [y]\n", 5, "'run' is given twice, first on line 4", "remove"),
    (RUN + "    shell: y\n", 5, "both 'run' and 'shell'", "one verb"),
    (RUN + "    timeout: soon\n", 5, "not a duration", "30s"),
    (RUN + "    timeout: 0\n", 5, "more than zero", "null"),
    (RUN + '    timeout: "{{ vars.size }}"\n', 5, "'1G' is not a duration", "30s"),
    (RUN + '    timeout: "{{ rank.rank }}"\n', 5, "'rank' is not defined here", "same for every rank"),
    (RUN + "    ranks: 4\n", 5, "expected a mapping", "{per_host: 4}"),
    (RUN + "    ranks: {per_host: 0}\n", 5, "not a rank count", "auto"),
    (RUN + "    ranks:\n      per_hots: 2\n", 6, "unknown key 'per_hots'", "'per_host'"),
    (RUN + "    ranks: {launcher: mpirun}\n", 5, "'mpirun' is not one of env, mpi", "'mpi'"),
    (RUN + "    limits:\n      nofiles: 5\n", 6, "'nofiles' is not one of", "'nofile'"),
    (RUN + "    env:\n      A: 1\n      PATH: {prefix: /x}\n", 7, "unknown key 'prefix'", "prepend"),
    (RUN + "    env: {A=B: 1}\n", 5, "cannot name an environment variable", "NAME: value"),
    (RUN + "    bind: atuo\n", 5, "not one of auto, none", "'auto'"),
    (RUN + "    bind:\n      - {local: 0}\n      - {numa: 1}\n", 7, "selects no rank", "`local`"),
    (RUN + "    bind:\n      - {local: 3-1}\n", 6, "runs backwards", ""),
    (RUN + "    matrix: {a: []}\n", 5, "a is empty", "at least one value"),
    (RUN + "    matrix: {a: 1}\n", 5, "expected a list", ""),
    (RUN + "    when: maybe\n", 5, "expected true or false", ""),
    (RUN + "    retries: -1\n", 5, "greater than or equal to 0", ""),
    (RUN + "    hosts: gpu[3-1]\n", 5, "not a host range", "gpu[01-16]"),
    (
        RUN + "    topology: absent.xml\n    ranks: {per_host: 1}\n",
        5,
        "does not exist",
        "relative to the playbook",
    ),
    (RUN + "    when: false\n    cwd: '{{ vars.nope }}'\n", 6, "'vars.nope'", "size"),
    (RUN + "    env: {GPUS: 0,1}\n", 5, "'1' has no value", "quote a value that holds a comma"),
    (RUN + "    env: {名: 字, N: , DEBUG:INFO }\n", 5, "'DEBUG:INFO' has no value", "space after each colon"),
    (RUN + "    when: vars.size == 1\n", 5, "expected true or false", "one whole template"),
    (RUN + '    timeout: "5m; 10m"\n', 5, "'5m; 10m' is not a duration", "write it like 500ms"),
    (RUN + "    env: {A: \x1b[31mred}\n", 5, "control character 0x1b", "ESC"),
    (RUN + "    parallel: 2\n", 5, "goes with `each_host: true`", "already run at once"),
    (RUN + "    each_host: true\n    parallel: 0\n", 6, "not a number of hosts", "write all"),
    (RUN + "    stop: {signal: USR9}\n", 5, "not a signal", "USR1"),
    (RUN + "    lease: 1s\n", 5, "at least 5s", "healthy jobs"),
    (RUN + "    retries: {delay: 1m}\n", 5, "'count' is missing", "count"),
    (RUN + "    retries: {count: 1, spare: n4}\n", 5, "unknown key 'spare'", "'spares'"),
    (RUN + "    each_host: true\n    retries: {count: 1, spares: n4}\n", 6, "cannot go with `each_host`", ""),
    (RUN + "    expect: {gbps: {min: 90% of the best}}\n", 5, "is not a limit", "median host"),
    (RUN + "    expect: {gbps: {}}\n", 5, "limits nothing", "`min` or `max`"),
    (RUN + "    repeat_for: 0\n", 5, "more than zero", ""),
    (RUN + "    ignore_errors: true\n", 5, "unknown key 'ignore_errors'", "'keep_going'"),
    ("version:\u00a01\n" + RUN, 1, "not valid YAML", "U+00A0"),
    ("steps:\n  - name\uff1as\n    run: [x]\n", 2, "not valid YAML", "U+FF1A"),
    ("```yaml\n" + RUN + "```\n", 1, "not valid YAML", "Markdown fence"),
    ("tasks: []\n", 1, "unknown key 'tasks'", "'steps'"),
    (HEAD + '    run: "echo {{ host.name }}"\n', 4, "expected a list of words", "`shell`"),
    (RUN + '    env: ["A={{ host.name }}"]\n', 5, "expected a mapping, not a list", ""),
    (HEAD + "    run: [x, null]\n", 4, "null cannot be written", "quote the word"),
    (RUN + "    ranks: {per_host: 4}\n    bind: [{local: 0-2}]\n", 6, "matches no bind rule", "exactly one"),
    (RUN + "    ranks: {}\n    bind: [{local: 0-7}, {rank: 0}]\n", 6, "rules 1 and 2", "exactly one"),
    (RUN + "    topology: ~no-such-user/t.xml\n", 5, "t.xml does not exist", "relative"),
    (RUN + f"    topology: {'t' * 300}\n", 5, "ttt does not exist", "relative"),
    (RUN + "    hosts: all!gpu07,gpu08\n", 5, "used or left out", "all!gpu01!gpu07"),
    (HEAD + "    run: [\"{{ 'x' | center(2000000) }}\"]\n", 4, "limit of 1048576", ""),
    (RUN + "---\nname: other\n", 6, "second YAML document", "one playbook"),
    (RUN + "    cwd: !!python/name:os.system x\n", 5, "not supported", ""),
]


@pytest.mark.parametrize(("text", "line", "cause", "hint"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_mistake(tmp_path, text, line, cause, hint):
    path = tmp_path / "p.yaml"
    path.write_text(text)
    with pytest.raises(InputError) as caught:
        rehearse(load(path))
    assert caught.value.where == f"{path}:{line}"
    assert cause in caught.value.message
    assert hint in (caught.value.hint or "")


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("[{local: 0}]", r"rank 1 \(local rank 1 on a\) matches no bind rule"),
        ("[{rank: 0-2}]", r"rank 3 \(local rank 1 on b\) matches no bind rule"),
        ("[{local: 0-1}, {rank: 2}]", "rank 2 .* matches rules 1 and 2"),
    ],
)
def test_each_rank_matches_exactly_one_rule(tmp_path, rules, cause):
    with pytest.raises(InputError, match=f":6: {cause}"):
        plan(tmp_path, RUN + f"    ranks: {{per_host: 2}}\n    bind: {rules}\n")


@pytest.mark.parametrize(
    "keys",
    [
        "ranks: {per_host: auto}, bind: [{local: 0}]",
        "ranks: {per_host: '{{ host.gpus + 2 }}'}, bind: [{local: 0}]",
        "env: '{{ host.labels }}', wrap: '{{ rank.nics }}'",
    ],
)
def test_what_the_right_hosts_would_mend_is_no_mistake_yet(tmp_path, keys):
    assert clusterctl("validate", write(tmp_path, f"steps: [{{name: s, run: [x], {keys}}}]")).stdout.endswith(
        "ok\n"
    )


def test_a_mistyped_command_gets_a_suggestion():
    assert "did you mean 'apply'?" in clusterctl("aply", expect=2).stderr


def test_settings_must_be_declared_and_required_vars_set(tmp_path):
    text = RUN.replace("1G", "null")
    with pytest.raises(InputError, match=r"(?s):1: the var 'size' is required.*--set size="):
        plan(tmp_path, text)
    with pytest.raises(InputError, match=r"(?s)--set sise: .*'size'"):
        plan(tmp_path, text, "sise=1")


def test_apply_reports_a_late_mistake_before_anything_starts(tmp_path, home):
    path = write(tmp_path, f"steps:\n- {{name: a, run: [touch, {tmp_path}/ran]}}\n- {{name: b, rnu: [x]}}\n")
    assert f"{path}:3: unknown key 'rnu'" in clusterctl("apply", path, expect=2).stderr
    assert not (tmp_path / "ran").exists()
    assert not home.exists()


ALIASES = "vars:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
AXES = ", ".join(f"k{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]" for n in range(12))
GROUPS = "steps: " + "[{name: g, matrix: {k: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}, steps: " * 9
TOO_MUCH = {
    "size": ("#" * (5 << 20), "limit of 4M"),
    "nesting": ("vars: " + "[" * 100_000, "limit of 64 levels"),
    "aliases": (ALIASES, "limit of 200000 values"),
    "matrix": (RUN + f"    matrix: {{{AXES}}}\n", "limit of 10000"),
    "groups": (GROUPS + "[{name: s, run: [x]}]" + "}]" * 9, "limit of 10000"),
    "hosts": (RUN + "    hosts: n[1-99999999999]\n", "limit of 65536 hosts"),
    "ranks": (RUN + "    hosts: n[1-1000]\n    ranks: {per_host: 4096}\n", "limit of 1048576"),
    "power": (HEAD + '    run: ["{{ 9 ** (9 ** 9) }}"]\n', "limit of 1048576"),
    "repeat": (HEAD + "    run: [\"{{ 'x' * 10000000000 }}\"]\n", "limit of 1048576"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_a_limit_is_named_under_a_cap_on_memory_and_time(tmp_path, kind):
    text, message = TOO_MUCH[kind]
    assert message in clusterctl("validate", write(tmp_path, text), expect=2, preexec_fn=cap).stderr
