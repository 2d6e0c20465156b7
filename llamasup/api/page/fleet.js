// Hosts, servers, their memory and their models.

import { button } from "./actions.js";
import { h } from "./dom.js";
import { chip, duration, empty, hue, number, sentence, size, width } from "./parts.js";

const RESIDENT = ["loading", "loaded", "unloading"];
const KINDS = ["local", "peer", "url"];

export function hosts(status) {
  const peers = status.hosts.map((host) =>
    h("a", { href: host.url, rel: "noreferrer", title: host.reason }, chip(host.state, `${host.name} ${host.state}`)),
  );
  const uptime = `${status.version} · up ${duration(Math.max(status.now - status.started, 1))}`;
  return [h("strong", status.host), h("span.hint", uptime), peers];
}

export function notices(status) {
  const differing = status.hosts.filter((host) => host.config_differs);
  const lines = [
    ...status.hosts.filter((host) => host.reason).map((host) => [host.state === "down" ? "bad" : "warn", host.reason]),
    ...differing.map((host) => ["warn", `The config of ${host.name} differs from ours`]),
    ...Object.entries(status.diverts).map(([pool, to]) => ["warn", `${pool} is diverted to ${to}`]),
    ...status.maintenance.map((name) => ["warn", `${name} is out for maintenance`]),
  ];
  const loan = status.loan?.reason?.replace("`llamasup reclaim`", "you reclaim it");
  return [
    loan && h("p.notice.warn", sentence(loan), " ", button("Reclaim", "reclaim")),
    lines.map(([tone, text]) => h("p.notice", { class: tone }, `${text}.`)),
  ];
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

export function servers(status) {
  const ordered = KINDS.flatMap((kind) => status.servers.filter((server) => server.kind === kind));
  if (!ordered.length) return empty("No servers are configured.");
  return ordered.map((server) =>
    h(
      "article.card.server",
      { "data-key": server.name, class: server.kind },
      h("header", h("h2", server.name), chip(server.state)),
      h("p.hint", { title: server.url }, place(server)),
      server.reason && h("p.reason", server.reason),
      server.memory && memory(server),
      server.kind === "url" ? keys(server) : h("ul.models", server.models.map((each) => model(server, each))),
    ),
  );
}

function place(server) {
  if (server.kind === "url") return server.cloud ? "Cloud endpoint" : "Private endpoint";
  const standby = server.standby_for && `standby for ${server.standby_for}`;
  return [`${server.device.toUpperCase()} on ${server.host}`, standby].filter(Boolean).join(" · ");
}

function memory({ name, memory, models }) {
  const total = memory.total_bytes;
  const held = models.filter((each) => each.memory_bytes);
  const parts = held.map((each) => [hue(`${name}/${each.name}`), each.name, each.memory_bytes]);
  const ofOtherServers = memory.models_bytes - held.reduce((sum, each) => sum + each.memory_bytes, 0);
  if (ofOtherServers > 0) parts.push(["others", "Models of other servers", ofOtherServers]);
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
    h(
      "p.legend",
      memory.others_bytes > 0 && h("span", h("i.swatch.others"), `Other programs ${size(memory.others_bytes)}`),
      memory.reserve_bytes > 0 && h("span", h("i.swatch.reserve"), reserve.title),
    ),
  );
}

function model(server, entry) {
  const target = `${server.name}/${entry.name}`;
  const isResident = RESIDENT.includes(entry.state);
  const slots = entry.state === "loaded" && "running" in entry && `${entry.running}/${entry.slots} slots`;
  const figures = [entry.kept && "stays loaded", slots, entry.memory_bytes && size(entry.memory_bytes)];
  const notes = [...(entry.notes ?? []), !server.reason && entry.reason].filter(Boolean);
  const state = entry.frozen ? "frozen" : entry.state;
  const canLoad = entry.state === "unloaded" || entry.state === "failed";
  const action = isResident ? button("Unload", "unload", target) : canLoad && button("Load", "load", target);
  return h(
    "li",
    { "data-key": entry.name, class: isResident && "resident" },
    h("i.swatch", { class: isResident && hue(target) }),
    h("span.name", entry.name, h("small", figures.filter(Boolean).join(" · "))),
    h("span", state !== "unloaded" && chip(state)),
    server.kind === "local" && action,
    notes.length > 0 && h("p.reason", notes.join("; ")),
  );
}

function keys(server) {
  const key = (each) => {
    const [tone, text] = keyState(each);
    return h("i", { class: tone, title: `Key ${each.number}: ${text}` });
  };
  const good = server.keys.filter((each) => !each.rejected).length;
  const resting = server.keys.filter((each) => each.rests_for).length;
  const summary = `${good} of ${server.keys.length} keys good${resting ? `, ${resting} resting` : ""}`;
  return [
    h("p.calls", h("b", server.in_flight), " in flight"),
    server.keys.length > 0 && [h("div.keys", { "aria-hidden": "true" }, server.keys.map(key)), h("p.hint", summary)],
  ];
}

function keyState(key) {
  if (key.rejected) return ["bad", "refused with a 401"];
  if (key.rests_for) return ["warn", `rests for ${duration(key.rests_for)}`];
  return key.in_flight ? ["info", "in use"] : ["idle", "free"];
}
