// Hosts, servers, their memory and their models.

import { button } from "./actions.js";
import { h } from "./dom.js";
import { isTroubled, troubleOf } from "./notices.js";
import { chip, duration, empty, hue, legend, number, sentence, size, width } from "./parts.js";

const RESIDENT = ["loading", "loaded", "unloading"];
const KINDS = ["local", "peer", "url"];
const SHOWN_MODELS = 5; // of each server, unless more than that are loaded

export function hosts(status) {
  const peers = status.hosts.map((host) =>
    h("a", { href: host.url, rel: "noreferrer", title: host.reason }, chip(host.state, `${host.name} ${host.state}`)),
  );
  const uptime = `${status.version} · up ${duration(Math.max(status.now - status.started, 1))}`;
  return [h("strong", status.host), h("span.hint", uptime), peers];
}

export function overview(status) {
  const { pause, queues } = status;
  const byHand = pause.code === "paused_by_hand";
  const left = status.batches
    .filter((batch) => batch.ended_at === null)
    .reduce((sum, batch) => sum + batch.total - batch.completed - batch.failed, 0);
  const longest = Math.max(0, ...queues.map((queue) => queue.oldest.seconds));
  const tile = (name, value, note) => h("div.card.tile", h("h2", name), h("b", value), h("span.hint", note));
  const background = h(
    "div.card.tile.wide",
    h("h2", "Background work"),
    h("b", { class: pause.paused && "held" }, byHand ? "Paused" : pause.paused ? "Held" : "May run"),
    h("span.hint", sentence(pause.reason?.replace("`llamasup resume`", "you resume it") ?? "nothing holds it")),
    byHand ? button("Resume", "resume") : button("Pause", "pause"),
  );
  return [
    tile("Running", number(status.running), status.running === 1 ? "request" : "requests"),
    tile("Waiting", number(status.waiting), status.waiting ? `for up to ${duration(longest)}` : "no queue"),
    tile("Batch lines", number(left), "left to do"),
    background,
  ];
}

/** `unfolded` has the names of the servers whose models are all shown. */
export function servers(status, unfolded) {
  const ordered = KINDS.flatMap((kind) => status.servers.filter((server) => server.kind === kind));
  if (!ordered.length) return empty("No servers are configured.");
  return ordered.map((server) =>
    h(
      "article.card.server",
      { "data-key": server.name, class: server.kind },
      h("header", h("h2", server.name), lend(server, status.servers), chip(server.state)),
      h("p.hint", { title: server.url }, place(server)),
      server.reason && h("p.reason", server.reason),
      server.memory && memory(server),
      server.kind === "url" ? keys(server) : models(server, unfolded.has(server.name)),
    ),
  );
}

/** A loan takes every GPU server of this host, so the button's subject names them all. */
function lend(server, all) {
  const isLendable = ({ kind, device }) => kind === "local" && device === "gpu";
  const isServing = server.state === "up" || server.state === "degraded";
  if (!isLendable(server) || !isServing) return null;
  const names = all.filter(isLendable).map((each) => each.name);
  return button("Lend", "lend", new Intl.ListFormat("en").format(names), "Lend the GPU");
}

function place(server) {
  if (server.kind === "url") return server.cloud ? "Cloud endpoint" : "Private endpoint";
  const standby = server.standby_for && `standby for ${server.standby_for}`;
  const build = server.build && `llama.cpp ${server.build}`;
  return [`${server.device.toUpperCase()} on ${server.host}`, standby, build].filter(Boolean).join(" · ");
}

function memory(server) {
  const { memory } = server;
  const total = memory.total_bytes;
  const ownNames = new Map(server.models.map((each) => [`${server.name}/${each.name}`, each.name]));
  const held = Object.entries(memory.by_target);
  const parts = held.map(([target, bytes]) => [hue(target), ownNames.get(target) ?? target, bytes]);
  const ofThisServer = new Set(ownNames.values());
  // A peer of an older release gives only the sum.
  if (!held.length && memory.models_bytes) parts.push(["others", "Models", memory.models_bytes]);
  if (memory.others_bytes) parts.push(["others", "Other programs", memory.others_bytes]);
  const used = parts.reduce((sum, [, , bytes]) => sum + bytes, 0);
  const labels = parts.map(([, label, bytes]) => `${label} ${size(bytes)}`);
  const reserve = { style: width(memory.reserve_bytes / total), title: `Reserve ${size(memory.reserve_bytes)}` };
  const device = memory.device + (memory.suspended ? " (suspended)" : "");
  const amount = total ? [h("b", size(used)), ` of ${size(total)}`] : h("b", size(used));
  return h(
    "div.memory",
    h("p", h("span.hint", { title: device }, device), h("span", { title: !memory.measured && "Estimated" }, amount)),
    total > 0 &&
      h(
        "div.bar",
        { role: "img", "aria-label": labels.join(", ") || "Empty" },
        parts.map(([tone, , bytes], at) => h("i", { class: tone, style: width(bytes / total), title: labels[at] })),
        memory.reserve_bytes > 0 && h("i.reserve", reserve),
      ),
    legend([
      ...parts.flatMap(([tone, label], at) => (ofThisServer.has(label) ? [] : [[tone, labels[at]]])),
      ...(memory.reserve_bytes > 0 ? [["reserve", reserve.title]] : []),
    ]),
  );
}

/** What is loaded comes first, and then what is wrong. */
function models(server, isUnfolded) {
  const rank = (each) => (RESIDENT.includes(each.state) ? 0 : isTroubled(each) ? 1 : 2);
  const ordered = server.models.toSorted((one, other) => rank(one) - rank(other));
  const least = Math.max(SHOWN_MODELS, ordered.filter((each) => rank(each) === 0).length);
  const text = isUnfolded ? "Show fewer" : `Show all ${ordered.length}`;
  return [
    h("ul.models", (isUnfolded ? ordered : ordered.slice(0, least)).map((each) => model(server, each))),
    ordered.length > least && button(text, "unfold", server.name, `${text} models of ${server.name}`),
  ];
}

function model(server, entry) {
  const target = `${server.name}/${entry.name}`;
  const isResident = RESIDENT.includes(entry.state);
  const slots = entry.state === "loaded" && "running" in entry && `${entry.running}/${entry.slots} slots`;
  const figures = [entry.kept && "stays loaded", slots, entry.memory_bytes && size(entry.memory_bytes)];
  const trouble = isTroubled(entry) ? troubleOf(entry) : !server.reason && entry.reason;
  const notes = [...(entry.notes ?? []), trouble, fate(entry)].filter(Boolean);
  const canLoad = server.state !== "lent" && (entry.state === "unloaded" || entry.state === "failed");
  const action = isResident ? button("Unload", "unload", target) : canLoad && button("Load", "load", target);
  return h(
    "li",
    { "data-key": entry.name, class: isResident && "resident" },
    h("i.swatch", { class: isResident && hue(target) }),
    h("span.name", entry.name, h("small", figures.filter(Boolean).join(" · "))),
    h("span", stateOf(entry)),
    server.kind === "local" && action,
    notes.length > 0 && h("p.reason", notes.join("; ")),
  );
}

function stateOf(entry) {
  if (entry.frozen) return chip("frozen");
  if (entry.draining || entry.turn_seconds_left === 0) return chip("waiting", "draining");
  if (entry.in_maintenance && !RESIDENT.includes(entry.state)) return chip("maintenance");
  if (entry.state === "unloaded") return entry.last_failure && chip("failed");
  return chip(entry.state);
}

function fate({ draining, successor, turn_seconds_left: left }) {
  if (draining) return `It goes once its answers have ended: ${draining}`;
  if (!successor) return null;
  const turn = left > 0 ? `Its turn ends within ${duration(Math.ceil(left))}, and ` : "";
  return `${turn}${successor} is next`;
}

function keys(server) {
  const key = (each) => {
    const [tone, text] = keyState(each);
    return h("i", { class: tone, title: `Key ${each.number}: ${text}` });
  };
  const good = server.keys.filter((each) => !each.rejected && !each.no_credit).length;
  const resting = server.keys.filter((each) => each.rests_for).length;
  const summary = `${good} of ${server.keys.length} keys good${resting ? `, ${resting} resting` : ""}`;
  return [
    h("p.calls", h("b", server.in_flight), " in flight"),
    server.keys.length > 0 && [h("div.keys", { "aria-hidden": "true" }, server.keys.map(key)), h("p.hint", summary)],
  ];
}

function keyState(key) {
  if (key.rejected) return ["bad", "refused with a 401"];
  if (key.no_credit) return ["bad", "has no credit"];
  if (key.rests_for) return ["warn", `rests for ${duration(key.rests_for)}`];
  return key.in_flight ? ["info", "in use"] : ["idle", "free"];
}
