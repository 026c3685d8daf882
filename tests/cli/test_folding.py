from clusterctl.cli.folding import BURST_LINES, MAX_FORMS, Folder
from clusterctl.model.launch import Output


def say(folder, host, rank, text):
    folder.add(Output(host, rank, "stdout", text.encode()))


def shown(folder, **options):
    return [(label, text) for label, _, text in folder.drain(**options)]


def test_what_hosts_print_alike_is_shown_once_and_in_each_hosts_order():
    folder = Folder()
    for rank, host in enumerate(["n1", "n2", "n3"]):
        say(folder, host, rank, f"{'odd' if rank == 2 else 'even'}\nsame\nsame\n")
    assert shown(folder) == [("n[1-2]", "even"), ("n3", "odd"), ("n[1-3]", "same"), ("n[1-3]", "same")]


def test_a_late_host_is_summed_up_before_it_says_something_new():
    folder = Folder(ranks=3)
    say(folder, "n1", 0, "a\nb\n")
    assert shown(folder) == [("n1 rank 0", "a"), ("n1 rank 0", "b")]
    say(folder, "n2", 1, "a\nb\nc\n")
    say(folder, "n2", 2, "a\n")
    assert shown(folder, last=True) == [
        ("n2 rank 1", "(the same 2 lines as above)"),
        ("n2 rank 1", "c"),
        ("n2 rank 2", "(the same 1 line as above)"),
    ]


def test_a_flood_is_cut_and_counted():
    folder = Folder(clock=lambda: 0)
    for _ in range(3):
        say(folder, "n1", 0, "x\n" * 4000)
    *lines, (_, note) = shown(folder, last=True)
    assert len(lines) == BURST_LINES
    assert note.startswith(f"{12000 - BURST_LINES} lines came too fast")


def test_thousands_of_ranks_with_their_own_words_take_a_few_lines():
    folder = Folder(ranks=8192, clock=lambda: 0)
    for rank in range(8192):
        say(folder, f"n{rank // 8}", rank, f"rank {rank} is ready\nstarting\n")
    *own, common, (_, note) = shown(folder, last=True)
    assert len(own) == MAX_FORMS
    assert common == ("n[0-1023] ranks 0-8191", "starting")
    assert note.startswith(f"{8192 - MAX_FORMS} lines of other ranks not shown")


def test_a_command_on_many_hosts_shows_each_hosts_answer():
    folder = Folder()
    for host in range(200):
        say(folder, f"n{host}", host, f"serial {host}\n")
    assert len(shown(folder, last=True)) == 200
