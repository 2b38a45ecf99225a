import dataclasses
import itertools
import random
from collections import defaultdict

import pytest
from sidecar_alerts.evaluator import Evaluator
from sidecar_alerts.settings import Settings

from sidecar.plugin import Kind, LaneStatus

WINDOW, STEP = 300, 30


def ok(table="db.t", **facts):
    return LaneStatus(**{"tenant": "a", "table": table, "server": "ch", **facts})


def failing(seconds, table="db.t", scope="table", **facts):
    trouble = {
        "state": "backoff",
        "kind": Kind(scope),
        "code": 252,
        "last_error": "Too many parts",
        "remedy": "wait",
    }
    clock = {"failing_seconds": seconds, "retries_total": 1 + seconds // STEP, "backlog_rows": 7}
    return ok(table, scope=scope, **trouble | clock | facts)


def run(lanes_at, until=1500, evaluator=None):
    evaluator = evaluator or Evaluator(Settings())
    return [(now, alert) for now in range(0, until, STEP) for alert in evaluator.sample(lanes_at(now), now)]


def story(lanes_at, **options):
    return [(now, alert.key.name, alert.status) for now, alert in run(lanes_at, **options)]


def test_a_failing_table_fires_once_and_resolves():
    """After a window of retries, with its error, backlog and remedy; and a window after it healed."""
    (fired_at, fired), (resolved_at, resolved) = run(lambda t: [failing(t) if t < 600 else ok(), ok("db.u")])
    assert (fired_at, fired.key, fired.status) == (300, ("TableFailing", "a", "db.t", ""), "firing")
    assert (fired.facts.error, fired.facts.backlog_rows, fired.facts.remedy) == ("Too many parts", 7, "wait")
    assert (resolved_at, resolved.key, resolved.status) == (900, fired.key, "resolved")


def test_a_short_failure_is_no_alert():
    """However many retries it took, and though it comes again after a calm."""
    assert story(lambda t: [failing(t % 600, retries_total=t * 9) if t % 600 < 270 else ok()]) == []


def test_failing_off_and_on_fires():
    """Retries that keep rising count, though each backoff is short."""

    def lanes(t):
        return [failing(1, retries_total=t) if t % 60 else ok(retries_total=max(0, t - STEP))]

    assert story(lanes) == [(330, "TableFailing", "firing")]


def test_a_failing_server_is_one_alert():
    """It sums its tables' backlog, and none of them fires, even one that stumbles when the server is back."""

    def lanes(t):
        if t < 600:
            return [failing(t, f"db.t{n}", "server") for n in range(8)]
        return [failing(t - 600, "db.t0", retries_total=t)] if t < 700 else []

    (_, fired), (_, resolved) = run(lanes)
    assert (fired.key, resolved.key) == (("ServerFailing", "", "", "ch"),) * 2
    assert fired.facts.backlog_rows == 56
    assert "db.t4 and 3 more" in fired.summary


@pytest.mark.parametrize(
    ("other", "stalled"),
    [
        (lambda t: ok("db.u", backlog_rows=5, oldest_seconds=t), True),
        (lambda t: ok("db.u"), False),
        (lambda t: ok("db.u", backlog_rows=5, oldest_seconds=t, delivered_total=t), False),
        (lambda t: ok("db.u", backlog_rows=5, oldest_seconds=0.5), False),
        (lambda t: ok("db.u", backlog_rows=5, oldest_seconds=t, state="paused"), False),
        (lambda t: ok("db.u", backlog_rows=5, oldest_seconds=t, tenant="b"), False),
    ],
    ids=["flat", "idle", "behind", "just woken", "paused", "another tenant"],
)
def test_a_stalled_tenant(other, stalled):
    """Only a table of the same tenant that has gone flat with rows waiting makes a failure a stall."""
    alerts = {alert.key.name: alert for _, alert in run(lambda t: [failing(t), other(t)])}
    assert set(alerts) == {"TableFailing", *["TenantStalled"] * stalled}
    assert not stalled or "db.u" in alerts["TenantStalled"].summary


@pytest.mark.parametrize("later", [ok(state="paused"), failing(1, scope="server", retries_total=0)])
def test_a_hidden_fault_is_not_resolved(later):
    """A pause or an outage says nothing about whether the table has healed."""
    told = story(lambda t: [failing(t) if t < 400 else later])
    assert told == [(300, "TableFailing", "firing")]


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("TableParked", {"state": "parked"}),
        ("TableStuck", {"state": "backoff", "stuck": "stalled"}),
        ("RowsLost", {"state": "lost", "loss": "rows were lost"}),
        ("BufferNearFull", {"queue_fill": 0.8}),
        ("DeadLettersNearFull", {"dead_letter_fill": 0.8}),
    ],
)
def test_states_fire_at_once(name, facts):
    """They resolve a window after the state has ended."""
    assert story(lambda t: [ok(**facts) if 60 <= t < 120 else ok()]) == [
        (60, name, "firing"),
        (420, name, "resolved"),
    ]


@pytest.mark.parametrize(("until", "told"), [(60, []), (9999, [(300, "TableStuck", "firing")])])
def test_an_election_is_not_an_alert(until, told):
    """A stream must stay unavailable for a whole window."""
    assert story(lambda t: [ok(state="backoff", stuck="unavailable") if t < until else ok()]) == told


def test_a_fill_that_hovers_stays_firing():
    """Just below the mark neither starts an alert nor ends one."""
    assert story(lambda t: [ok(queue_fill=0.81 if t == 90 else 0.75)]) == [(90, "BufferNearFull", "firing")]


def test_dead_letters_rising():
    """The threshold counts rows within one window, and letters that were dealt with long ago are no news."""

    def lanes(t):
        return [ok(dead_lettered_total=1000 + sum(t >= at for at in (30, 400, 430, 460)))]

    told = story(lanes, evaluator=Evaluator(Settings(min_dead_letters=3)))
    assert told == [(480, "DeadLettersRising", "firing"), (810, "DeadLettersRising", "resolved")]


def test_a_successor_knows_old_letters_from_new():
    """Those that came between two evaluators fire; those that the first had seen do not."""
    first = Evaluator(Settings())
    run(lambda t: [ok(dead_lettered_total=5, dead_letters=5)], evaluator=first)
    for total, names in ((5, []), (6, ["DeadLettersRising"])):
        second = Evaluator(Settings(), first.firing.values(), first.totals)
        changes = second.sample([ok(dead_lettered_total=total, dead_letters=total)], 2000)
        assert [alert.key.name for alert in changes] == names


def wander(lane, generator, pace):
    if generator.random() < pace:
        scope = generator.choice([None, None, "table", "server"])
        state = generator.choice(["backoff", "parked"] if scope else ["ok", "ok", "paused"])
        lane = dataclasses.replace(lane, scope=scope, state=state, failing_seconds=0)
    return dataclasses.replace(
        lane,
        failing_seconds=lane.failing_seconds + STEP * bool(lane.scope),
        retries_total=lane.retries_total + bool(lane.scope),
        dead_lettered_total=lane.dead_lettered_total + (generator.random() < pace / 4),
        queue_fill=generator.random() ** 12,
        dead_letter_fill=generator.random() ** 12,
        backlog_rows=1,
        oldest_seconds=generator.choice([0, 999]),
    )


def test_nothing_flaps():
    """Whatever lanes do, and through takeovers, each firing lasts over a window and then resolves."""
    names = set()
    for seed in range(30):
        generator, evaluator, history = random.Random(seed), Evaluator(Settings()), defaultdict(list)
        lanes, pace = [ok(f"db.t{n}") for n in range(3)], generator.choice([0.05, 0.2, 0.9])
        for now in range(0, 9000, STEP):
            lanes = [wander(lane, generator, pace) if now < 8500 else ok(lane.table) for lane in lanes]
            if now < 8500 and generator.random() < 0.02:
                evaluator = Evaluator(Settings(), evaluator.firing.values(), evaluator.totals)
            for alert in evaluator.sample(lanes, now):
                history[alert.key].append((now, alert.status))
        for key, changes in history.items():
            names.add(key.name)
            assert [status for _, status in changes] == ["firing", "resolved"] * (len(changes) // 2), seed
            for (start, status), (end, _) in itertools.pairwise(changes):
                assert status == "resolved" or end - start > WINDOW, seed
    assert len(names) == 7
