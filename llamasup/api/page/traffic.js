// Pools, the queue, batches, requests and the log.

import { button, requestLink } from "./actions.js";
import { h } from "./dom.js";
import { NONE, chip, clock, duration, empty, meter, number, percent, sentence, table, timeLeft } from "./parts.js";

const SHOWN_RUNNING = 5;
const SHOWN_QUEUES = 8;
const SHOWN_BATCHES = 12;
const SHOWN_ENDED_BATCHES = 3;
// The overview tells these in full.
const HOLDS = {
  interactive_request: "held by an interactive session",
  interactive_session: "held by an interactive session",
  paused_by_hand: "paused by hand",
};

export function pools(all) {
  return all.length ? all.map(pool) : empty("No pools are configured. A pool gives a name failover.");
}

function pool({ name, via, pool: servedBy, priority, decision, served, targets, findings }) {
  const rate = served.per_minute && `${number(served.per_minute)} a minute`;
  const about = [via.length > 0 && `sent on to ${servedBy}`, priority, rate].filter(Boolean).join(" · ");
  const columns = ["Target", ["Served", "share"], ["Weight", "figure minor"], ["Latency", "figure minor"]];
  const rows = targets.map((each) => ({
    key: each.target,
    cells: [
      h("span.target", { class: each.chosen && "next", title: each.reason }, tier(each), each.target),
      [meter(each.share ?? 0, `Served by ${each.target}`, "info"), percent(each.share)],
      each.weight_in_tier < 1 ? h("span", { title: "Of its tier" }, percent(each.weight_in_tier)) : NONE,
      duration(each.latency?.p50),
      each.errors ? `${each.errors}/${each.calls}` : NONE,
      standing(each),
    ],
  }));
  return h(
    "article.pool",
    { "data-key": name },
    h("header", h("h3", name), h("span.hint", about), !decision.target && !decision.waits && chip("down")),
    table([...columns, ["Errors", "figure minor"], ["State", "state"]], rows),
    findings.map((finding) => h("p.notice.warn", finding.text)),
  );
}

const tier = (target) => h("small", { title: `Tier ${target.tier}${target.chosen ? ", and next" : ""}` }, target.tier);

function standing({ state, breaker, reason }) {
  const open = { open: "breaker open", probing: "probing" }[breaker.state];
  return h("span", { title: reason }, open ? chip("down", open) : chip(state));
}

export function running(status) {
  const shown = status.requests.slice(0, SHOWN_RUNNING);
  if (!shown.length) return empty("Nothing is running.");
  const row = (each) => {
    const name = each.target ?? each.model;
    const progress = [
      each.caller,
      each.held ? "held" : each.priority === "background" && each.priority,
      each.prompt_read && `${number(each.prompt_read)} tokens read`,
      each.tokens && `${number(each.tokens)} written`,
    ];
    return h(
      "li",
      { "data-key": each.id },
      h(
        "p",
        requestLink(each.id, name),
        h("span.figure", duration(each.seconds)),
        button("Cancel", "cancel-request", each.id, `Cancel the request of ${each.caller} to ${name}`),
      ),
      h("p.reason", progress.filter(Boolean).join(" · ")),
    );
  };
  const more = status.running - shown.length;
  return [h("ul.rows", shown.map(row)), more > 0 && empty(`And ${number(more)} more.`)];
}

export function queue(status) {
  const shown = status.queues.slice(0, SHOWN_QUEUES);
  if (!shown.length) return empty("Nothing is waiting.");
  const row = ({ count, oldest }) =>
    h(
      "li",
      { "data-key": `${oldest.priority} ${oldest.model} ${oldest.target}` },
      h(
        "p",
        requestLink(oldest.id, oldest.model || oldest.id),
        h("span.hint", `${number(count)} ${oldest.priority}`),
        h("span.figure", duration(oldest.seconds)),
      ),
      h("p.reason", why(oldest) + timeLeft(oldest)),
    );
  const more = status.waiting - shown.reduce((sum, each) => sum + each.count, 0);
  return [h("ul.rows", shown.map(row)), more > 0 && empty(`And ${number(more)} more.`)];
}

const why = ({ code, reason }) => HOLDS[code] ?? reason;

export function batches(status) {
  const unfinished = status.batches.filter((each) => each.ended_at === null);
  const ended = status.batches.filter((each) => each.ended_at !== null).slice(0, SHOWN_ENDED_BATCHES);
  if (!status.batches.length) return empty("No batches. Start one with llamasup batch submit.");
  const more = unfinished.length - SHOWN_BATCHES;
  return [
    h("ul.rows", [...unfinished.slice(0, SHOWN_BATCHES), ...ended].map(batch)),
    more > 0 && empty(`And ${more} more; see llamasup batch list.`),
  ];
}

function batch(each) {
  const done = each.completed + each.failed;
  const name = each.metadata?.name || each.filename || each.id;
  const canCancel = each.ended_at === null && each.status !== "cancelling";
  const figures = [
    `${number(done)} of ${number(each.total)}`,
    each.failed && `${number(each.failed)} failed`,
    each.model,
    each.seconds_left && `${duration(each.seconds_left)} left`,
  ];
  return h(
    "li",
    { "data-key": each.id },
    h(
      "p",
      h("span.name", { title: each.id }, name),
      batchState(each),
      canCancel && button("Cancel", "cancel-batch", each.id, `Cancel ${name}`),
    ),
    meter(done / (each.total || 1), name, each.paused ? "warn" : canCancel ? "info" : "idle"),
    h("p.reason", figures.filter(Boolean).join(" · ")),
    each.reason && h("p.reason", why(each)),
    each.flaw && h("p.reason", sentence(each.flaw)),
  );
}

function batchState({ paused, status, completed, failed }) {
  if (paused) return chip("paused");
  if (status !== "completed" || !failed) return chip(status);
  return completed ? chip("degraded", "some lines failed") : chip("failed", "all lines failed");
}

export function requests(all, servers) {
  const hostOf = (target) => servers.find((each) => each.kind === "peer" && target?.startsWith(`${each.name}/`))?.host;
  if (!all.length) return empty("No requests yet.");
  // Only the host that served a request knows its wait, and the details ask that host.
  const waited = ({ id, target, queued, swapping, paused }) =>
    hostOf(target) ? requestLink(id, `on ${hostOf(target)}`) : duration(queued + swapping + paused);
  const names = ["Time", ["Model", "model"], ["Client", "minor"], ["Served by", "minor"]];
  const figures = ["Waited", "First token", "Tokens in", "Cached", "Out", "Tokens/s"];
  const headings = [...names, ...figures.map((name) => [name, "figure minor"]), ["Took", "figure"]];
  const rows = all.map(({ tokens, ...each }) => ({
    key: each.id,
    cells: [
      requestLink(each.id, clock(each.at)),
      each.model,
      each.caller,
      each.target ?? NONE,
      waited(each),
      duration(each.first_token),
      tokens ? number(tokens.input) : NONE,
      tokens?.input ? percent(tokens.cached / tokens.input) : NONE,
      tokens ? number(tokens.output) : NONE,
      each.tokens_per_second ? number(each.tokens_per_second) : NONE,
      duration(each.seconds),
      h("span", { title: each.reason }, chip(each.outcome)),
    ],
  }));
  return table([...headings, ["Outcome", "state"]], rows);
}

export function log(lines) {
  const line = ([at, level, text]) => h("p", { "data-key": at, class: level }, h("time", clock(at)), text);
  return h("div", lines.map(line));
}
