import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import console, plain, print_json, table
from llamasup.config.units import show_duration

if TYPE_CHECKING:
    from rich.console import RenderableType

Json = dict[str, Any]
Lines = Iterator["RenderableType"]

_FINE = ("ok", "running", "waiting")
_WAITS = ("queued", "swapping", "paused")


def explain(
    name: Annotated[str, typer.Argument(help="A pool, a model, server/model, or a request's X-Request-Id.")],
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say where a request would go now and why, or what became of one. Exits 1 if something is wrong."""
    answer = Client(url, config).get("/admin/explain", name=name.encode(errors="replace").decode())
    if as_json:
        print_json(answer)
    else:
        from rich.console import Group

        console().print(Group(*(_request(answer) if answer["kind"] == "request" else _name(answer))))
    if _shows_a_problem(answer):
        raise typer.Exit(1)


def _shows_a_problem(answer: Json) -> bool:
    if answer["kind"] == "request":
        return answer["outcome"] not in _FINE
    return bool(answer["findings"]) or _is_refused(answer["decision"])


def _is_refused(decision: Json) -> bool:
    return not (decision["target"] or decision["waits"])


def _name(answer: Json) -> Lines:
    targets = answer["targets"]
    yield plain(f"{answer['name']}: a {answer['kind']}, {answer['priority']}, as {answer['host']} sees it", "bold")
    yield from map(plain, _routing(answer))
    yield plain(_decision(answer["decision"]), "red" if _is_refused(answer["decision"]) else "")
    for finding in answer["findings"]:
        yield from ("", plain(finding["text"], "yellow"))
    yield ""
    yield _figures(targets, is_pool=answer["kind"] == "pool")
    if answer["served"]["count"]:
        yield plain(_traffic(answer), "dim")
    if skipped := [(each["target"], each["reason"]) for each in targets if each["reason"] and not each["chosen"]]:
        yield from ("", table(("SKIPPED", "WHY"), skipped))
    if ceilings := {each["ceiling_of"]: each["ceiling"] for each in targets if each["ceiling"]}:
        rows = [(name, _rate(each["per_minute"]), each["cause"], each["remedy"]) for name, each in ceilings.items()]
        yield from ("", table(("CEILING OF", "A MINUTE", "SET BY", "TO LIFT IT"), rows))
    if errors := [(each["target"], each["last_error"]) for each in targets if each["last_error"]]:
        yield from ("", table(("FAILED", "LAST ERROR"), errors))
    if events := [(_clock(event["at"]), f"{event['subject']}: {event['text']}") for event in answer["events"]]:
        yield from ("", table(("LATELY", ""), events))


def _routing(answer: Json) -> Iterator[str]:
    if answer["via"]:
        how = "diverted" if answer["diverted_to"] else "redirected"
        yield f"It is {how}: {' -> '.join([*answer['via'], answer['pool']])}."
    for rule in answer["redirects"]:
        terms = (f"{key}: {', '.join(v) if isinstance(v, list) else v}" for key, v in rule["when"].items())
        yield f"A request with {{{'; '.join(terms)}}} goes to the pool {rule['pool']} instead."
    if answer["spill_after"] is not None:
        when = f"after {_seconds(answer['spill_after'])}" if answer["spill_after"] else "at once"
        yield f"A busy tier spills to the next {when}."


def _decision(decision: Json) -> str:
    queue = f" Waiting already: {decision['waiting']}." if decision["waiting"] else ""
    if _is_refused(decision):
        return f"A request now is refused with {decision['code']}: {decision['reason']}"
    where = f"goes to {decision['target']}" if decision["target"] else "waits"
    return f"A request now {': '.join(filter(None, (where, decision['reason'])))}.{queue}"


def _figures(targets: list[Json], *, is_pool: bool) -> "RenderableType":
    columns = {
        "TIER": [each["tier"] for each in targets],
        "TARGET": [each["target"] for each in targets],
        "STATE": [each["state"] for each in targets],
        "WEIGHT": [_percent(each["weight_in_tier"]) for each in targets],
        "GOT": [_percent(each["share_in_tier"]) for each in targets],
        "OF POOL": [_percent(each["share"]) for each in targets],
        "P50/P95": [_spread(each["latency"]) for each in targets],
        "ERRORS": [f"{each['errors']}/{each['calls']}" for each in targets],
        "BREAKER": [each["breaker"]["state"] for each in targets],
    }
    headings = list(columns) if is_pool else ["TARGET", "STATE", "P50/P95", "ERRORS", "BREAKER"]
    return table(headings, zip(*(columns[heading] for heading in headings), strict=True))


def _traffic(answer: Json) -> str:
    served = answer["served"]
    first_token = f"; first token {_spread(answer['first_token'])}" if answer["first_token"] else ""
    return (
        f"WEIGHT and GOT are shares of the tier. Of the last {served['count']} answers, "
        f"over {show_duration(served['seconds'])}: waited {_spread(answer['waits'])}{first_token}."
    )


def _request(answer: Json) -> Lines:
    outcome, peer = answer["outcome"], answer["peer"]
    yield plain(f"{answer['id']}: {outcome}, {_seconds(answer['seconds'])}", "bold" if outcome in _FINE else "bold red")
    if answer["reason"]:
        yield plain(answer["reason"], "yellow")
    route = dict.fromkeys(filter(None, (answer["model"], *answer["via"], answer["pool"], answer["target"])))
    rows = [
        ("Route", f"{' -> '.join(route)}, {answer['priority']}"),
        (f"On {answer['host']}", _waits(answer)),
        (f"On {peer['host']}", _waits_on(peer)) if peer else None,
        ("First token", _seconds(answer["first_token"])) if answer["first_token"] is not None else None,
        ("Tokens", _tokens(answer)) if answer["tokens"] else None,
    ]
    yield ""
    yield table(("Arrived", f"{_clock(answer['at'])} from {answer['client']}, {answer['path']}"), filter(None, rows))
    if attempts := answer["attempts"]:
        tries = [(a["target"], _seconds(a["after"]), _seconds(a["seconds"]), a["outcome"]) for a in attempts]
        yield from ("", table(("ATTEMPT", "AFTER", "TOOK", "OUTCOME"), tries))
    if skipped := [(each["target"], each["reason"]) for each in answer["skipped"]]:
        yield from ("", table(("SKIPPED", "WHY, AT THE TIME"), skipped))


def _waits(times: Json) -> str:
    done = ", ".join(f"{name} {_seconds(times[name])}" for name in _WAITS)
    return f"{done}, before the present wait" if times["outcome"] == "waiting" else done


def _waits_on(peer: Json) -> str:
    if "outcome" not in peer:
        return "unknown: it is down, or has forgotten the request"
    return ": ".join(filter(None, (_waits(peer), peer["reason"])))


def _tokens(answer: Json) -> str:
    tokens, speed = answer["tokens"], answer["tokens_per_second"]
    text = f"{tokens['input']} in, of which {tokens['cached']} from the cache; {tokens['output']} out"
    return f"{text}, at {speed:.1f} a second" if speed else text


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms" if 0.0005 < seconds < 0.9995 else show_duration(seconds)


def _spread(spread: Json | None) -> str:
    return f"{_seconds(spread['p50'])}/{_seconds(spread['p95'])}" if spread else "-"


def _percent(share: float | None) -> str:
    return "-" if share is None else "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _rate(per_minute: float) -> str:
    return f"{per_minute:,.0f}" if per_minute >= 10 else f"{per_minute:.2g}"


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S" if time.time() - moment < 43200 else "%b %d %H:%M", time.localtime(moment))
