// What is wrong, and what an admin has set going. Each stays at the top until it is over.

import { button } from "./actions.js";
import { h } from "./dom.js";
import { duration, sentence } from "./parts.js";

const SHOWN_MODELS = 3;
const BROKEN = ["failed", "too_large", "unavailable"];

export const isTroubled = (model) =>
  !model.in_maintenance && (BROKEN.includes(model.state) || Boolean(model.last_failure));

/** Says what is wrong with a troubled model. Unless it is broken, its `reason` is about its server, such as a loan. */
export const troubleOf = (model) => (BROKEN.includes(model.state) ? model.reason : model.last_failure) ?? model.state;

export function notices(status) {
  return [...troubles(status).map((text) => notice("bad", text)), ...status.actions.map(action), ...warnings(status)];
}

function troubles(status) {
  const downHosts = status.hosts.filter((host) => host.state === "down");
  const isOnItsOwn = (server) => !downHosts.some((host) => host.name === server.host);
  const servers = status.servers.filter(isOnItsOwn);
  const models = servers
    .filter((server) => server.state !== "down")
    .flatMap((server) => server.models.filter(isTroubled).map((model) => troubleWithName(server, model)));
  return [
    ...status.refused_reload.map((error) => `The last reload was refused: ${error}`),
    ...downHosts.map((host) => host.reason),
    ...servers.filter((server) => server.state === "down").map((server) => `${server.name} is down: ${server.reason}`),
    ...Object.entries(status.breakers).map(([target, reason]) => `${target}: ${reason}`),
    ...models.slice(0, SHOWN_MODELS),
    ...(models.length > SHOWN_MODELS ? [`${models.length - SHOWN_MODELS} more models have a problem`] : []),
  ];
}

function troubleWithName(server, model) {
  const target = `${server.name}/${model.name}`;
  const trouble = troubleOf(model);
  return trouble.includes(target) ? trouble : `${target}: ${trouble}`;
}

function warnings(status) {
  const loan = status.loan?.reason?.replace("`llamasup reclaim`", "you reclaim it");
  const texts = [
    ...status.hosts.filter((host) => host.state === "recovering").map((host) => host.reason),
    ...status.hosts.filter((host) => host.config_differs).map((host) => `The config of ${host.name} differs from ours`),
    ...new Set(status.servers.map((server) => server.build_warning).filter(Boolean)),
    ...status.winding_down.map(
      (target) => `${target} stays in memory until its answers have ended: a reload removed or replaced its server`,
    ),
    ...Object.entries(status.diverts).map(([pool, to]) => `${pool} is diverted to ${to}`),
    ...Object.entries(status.suspended_diverts).map(([pool, to]) => `The divert of ${pool} to ${to} is not in force`),
    ...status.maintenance.map((name) => `${name} is out for maintenance`),
    ...status.servers.filter((server) => server.kind === "peer").flatMap(maintenanceOnItsHost),
  ];
  const lent = loan && notice("warn", sentence(loan), button("Reclaim", "reclaim"));
  return [lent, texts.map((text) => notice("warn", text))];
}

function maintenanceOnItsHost(server) {
  const names = server.models.filter((model) => model.in_maintenance).map((model) => `${server.name}/${model.name}`);
  return names.length > 0 ? [`Out for maintenance on ${server.host}: ${names.toSorted().join(", ")}`] : [];
}

function action({ id, action: verb, target, seconds, reason, error }) {
  const subject = `${verb} of ${target}`;
  const text = error ? `failed: ${error}` : `has taken ${duration(seconds)} so far${reason ? `: ${reason}` : ""}`;
  const label = error ? "Dismiss" : "Call off";
  const control = button(label, "call-off", id, `${label} the ${subject}`);
  const line = notice(error ? "bad" : "info", `The ${subject} ${text}`, control);
  line.dataset.key = id;
  return line;
}

function notice(tone, text, control) {
  return h("p.notice", { class: tone }, h("span", text.endsWith(".") ? text : `${text}.`), control);
}
