from types import SimpleNamespace

from bayesppl.cli import output
from bayesppl.utils.progress import check_deadline, time_phases


def test_progress_timer_starts_at_first_report(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(output, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with output.show_progress("Sampling") as advance:
        for second, done in [(30, 1), (35, 2), (41, 3), (45, 4)]:
            clock.now = second
            advance(done, 10)
    assert capsys.readouterr().err == "Sampling: 30%\n"


def test_phases_are_shown_once_a_command_is_slow(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(output, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with output.show_phases(), time_phases() as timer:
        timer.start_phase("solving")
        for second in (1, 12):
            clock.now = second
            check_deadline(1_000)
    assert capsys.readouterr().err == "Solving: 2,000 density evaluations\n"
